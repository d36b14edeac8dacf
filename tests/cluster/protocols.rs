//! What the listeners do with odd requests and unwelcome callers.

use crate::support::http::Caller;
use crate::support::*;

#[tokio::test]
async fn bad_requests_get_an_error_in_the_protocols_own_form() {
    let lab = Lab::shared().await;
    let berth = lab.sandbox.berth();
    let (extender, webhook) = (lab.extender(berth), lab.webhook(berth));
    let deep = format!(r#"{{"Pod": {{"spec": {{"containers": {}}}}}}}"#, "[".repeat(100_000));
    let quantity = r#"{"Pod": {"spec": {"overhead": {"cpu": "lots"}}}, "NodeNames": []}"#;
    for body in ["", "{", "null", "[]", "{}", "\u{0}", r#"{"Pod": 7, "PodName": 7, "request": 7}"#, &deep, quantity] {
        for (route, expected) in
            [("/filter", 200), ("/bind", 200), ("/unsuitable-nodes", 200), ("/prioritize", 400), ("/preempt", 400)]
        {
            let (status, reply) = extender.send(route, body.to_owned()).await.unwrap();
            assert_eq!(status, expected, "{route}");
            assert_contains(&reply["Error"], "cannot read the request");
        }
        let (status, reply) = webhook.send("/mutate/pods", body.to_owned()).await.unwrap();
        assert_eq!(
            (status, text(&reply["kind"]), &reply["response"]["allowed"]),
            (400, "AdmissionReview", &json!(false))
        );
    }

    for (request, cause) in [
        (json!({"uid": "u", "kind": {"kind": "Secret"}, "object": {}}), "admits a Pod"),
        (json!({"uid": "u", "object": null}), "must be a Pod"),
        (json!({"uid": "u", "object": {"spec": {"containers": "all"}}}), "cannot read the object"),
    ] {
        let response = &webhook.post("/mutate/pods", &json!({"request": request})).await["response"];
        assert_eq!((text(&response["uid"]), &response["allowed"]), ("u", &json!(false)));
        assert_contains(&response["status"]["message"], cause);
    }
    let crowd = json!({"Pod": {}, "NodeNames": vec!["n"; 20_001]});
    assert_contains(&extender.post("/filter", &crowd).await["Error"], "limit of 20000 nodes");
    let ghost = json!({"PodName": "../nodes/x", "PodNamespace": lab.id, "PodUID": "u", "Node": "n"});
    assert_contains(&extender.post("/bind", &ghost).await["Error"], "berth: ");
    assert_eq!(berth.probe("/readyz").await.unwrap().0, 200);
}

#[tokio::test]
async fn only_a_caller_with_our_client_certificate_reaches_the_extender() {
    let lab = Lab::shared().await;
    let (berth, plane) = (lab.sandbox.berth(), lab.sandbox.plane());
    let anonymous = Caller::new(berth.extender_url(), &plane.cert_dir(), false);
    assert!(anonymous.send("/bind", "{}").await.is_err());
    assert_eq!(lab.webhook(berth).send("/bind", "{}").await.unwrap().0, 404);

    // It trusts the server, but presents another authority's certificate, or the server's own.
    for (from, stem) in [(plane.api_cert_dir(), "client"), (plane.cert_dir(), "tls")] {
        let dir = tempfile::tempdir().unwrap();
        std::fs::copy(plane.cert_dir().join("ca.crt"), dir.path().join("ca.crt")).unwrap();
        for extension in ["crt", "key"] {
            std::fs::copy(from.join(format!("{stem}.{extension}")), dir.path().join(format!("client.{extension}")))
                .unwrap();
        }
        assert!(Caller::new(berth.extender_url(), dir.path(), true).send("/bind", "{}").await.is_err(), "{stem}");
    }
}

#[tokio::test]
async fn a_scheduler_that_sends_whole_nodes_works_too() {
    let lab = Lab::private(|options| options.scheduler = false).await;
    let mut config = lab.sandbox.scheduler_config(lab.sandbox.berth());
    config["extenders"][0]["nodeCacheCapable"] = false.into();
    let _scheduler = lab.sandbox.plane().start_scheduler(&config).unwrap();
    for node in ["a", "b"] {
        lab.node(node, json!({})).await;
    }
    let pool = lab.pool("slots", json!({"scope": "Node", "capacity": 2, "placement": "Pack"})).await;
    let (first, second) = (lab.holder("first", &pool, 1).await, lab.holder("second", &pool, 1).await);
    let third = lab.holder("third", &pool, 2).await;
    assert!(node_of(&first) == node_of(&second) && node_of(&first) != node_of(&third));
    let waiter = lab.waiter("fourth", &pool, 1).await;
    lab.finish(&third).await;
    lab.until_bound(&waiter).await;
}
