use super::*;

#[tokio::test]
async fn nobody_without_the_link_gets_through() {
    let lab = Lab::shared().await;
    let (pool, ui) = (lab.pool("rigs", json!({"capacity": 1})).await, Ui::start(&lab.sandbox.kubeconfig(), &[]).await);
    let ((origin, token), taint) = (ui.parts(), json!({"pool": name(&pool), "key": "k", "effect": "NoSchedule"}));
    assert!(origin.starts_with("http://127.0.0.1:") && token.len() == 32);
    let bearer = format!("Bearer {token}");
    let (good, cookie) = (("authorization", bearer.as_str()), format!("token={token}"));
    for (headers, status) in [
        (&[][..], 401),
        (&[("authorization", "Bearer ")], 401),
        (&[("authorization", &bearer[..bearer.len() - 1])], 401),
        (&[("cookie", &cookie)], 401),
        (&[good, ("host", "example.com")], 403),
        (&[good, ("host", "127.0.0.1.example.com")], 403),
        (&[good, ("origin", "http://example.com")], 403),
        (&[good, ("origin", "http://127.0.0.1:1")], 403),
        (&[good, ("origin", "null")], 403),
    ] {
        assert_eq!(ui.send("/api/pools", headers, None).await.status(), status, "{headers:?}");
        assert_eq!(ui.send("/api/taint", headers, Some(taint.clone())).await.status(), status, "{headers:?}");
    }
    assert_eq!(ui.send("/api/pools", &[good, ("origin", origin)], None).await.status(), 200);
    let page = ui.send("/", &[], None).await;
    assert_contains(page.headers()["content-security-policy"].to_str().unwrap(), "default-src 'self'");
    assert!(page.status() == 200 && !page.body().contains(token));
    assert_eq!(ui.send("/../guard.rs", &[], None).await.status(), 404);

    assert_contains(lab.berth(&["ui", "--addr=192.0.2.1:0"]).await.unwrap_err(), "pass --read-only");
    assert_contains(lab.berth(&["ui", "pools\"><b>"]).await.unwrap_err(), "what follows #");
    let wall = Ui::start(&lab.sandbox.kubeconfig(), &["--read-only"]).await;
    assert_ne!(wall.parts().1, token);
    assert_eq!(wall.call("/api/taint", Some(taint)).await.0, 403);
    assert_eq!(wall.get("/api/session").await["mayTaint"], false);
    let taints = lab.api.list("berth.dev/v1", "PoolTaint", "", &format!("berth.dev/pool={}", name(&pool))).await;
    assert_eq!(taints.unwrap(), [Value::Null; 0]);

    for (route, status, cause) in [
        ("/api/pools/no-such-pool", 404, "no pool"),
        ("/api/explain?namespace=default&name=..", 400, "lower-case"),
        ("/api/explain?namespace=default&name=nobody", 404, "no pod nobody"),
        ("/api/usage?since=soon", 400, "such as 30m"),
        ("/api/what-if?pool=a&capacity=0", 400, "whole numbers"),
    ] {
        let reply = ui.call(route, None).await;
        assert_eq!(reply.0, status, "{route}");
        assert_contains(&reply.1["error"], cause);
    }
}
