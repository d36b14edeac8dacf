//! `until.berth.dev/<pool>`: units that go back when one container has ended.

use crate::support::*;

#[tokio::test]
async fn the_units_go_back_with_the_container_and_the_pod_runs_on() {
    for assign in ["AtBind", "BeforeScheduling"] {
        let lab = Lab::with_nodes(1).await;
        let spec = json!({"capacity": 1, "assign": assign});
        let (compiler, simulator) = tokio::join!(lab.pool("compiler", spec.clone()), lab.pool("simulator", spec));
        let until_key = format!("until.berth.dev/{}", name(&compiler));
        let annotations = json!({&until_key: "compile", berth::sandbox::MANUAL: ""});
        let more = json!({"metadata": {"annotations": annotations}, "spec": {"restartPolicy": "Never", "initContainers": [{"name": "compile", "image": "app"}]}});
        let flow =
            lab.until_bound(&lab.create(lab.pod_asking("flow", &[(&compiler, 1), (&simulator, 1)], more)).await).await;
        let next = lab.waiter("next", &compiler, 1).await;
        let moved = json!({"metadata": {"annotations": {&until_key: "main"}}});
        assert_contains(lab.api.patch(&flow, moved).await.unwrap_err(), "cannot change");

        let ended = json!({"terminated": {"exitCode": 0, "reason": "Completed"}});
        let status =
            json!({"name": "compile", "image": "app", "imageID": "", "ready": true, "restartCount": 0, "state": ended});
        lab.api.patch_status(&flow, json!({"phase": "Running", "initContainerStatuses": [status]})).await.unwrap();
        lab.until_event(&flow, "Released", "the container that they were for has ended").await;
        lab.finish(&lab.until_bound(&next).await).await;
        lab.until_holds(&compiler, 0).await;

        let report = async |command: &[&str]| {
            serde_json::from_str::<Value>(&lab.berth(&[command, &["-o", "json"]].concat()).await.unwrap()).unwrap()
        };
        let usage = async || report(&["usage", name(&compiler)]).await;
        until("history to have both", || async { (usage().await["rows"][0]["holds"] == 2).then_some(()) }).await;
        let status = report(&["status", name(&compiler)]).await["pools"][0].take();
        assert_eq!((&status["units"]["used"], &status["uncounted"]), (&json!(0), &json!([])));
        assert_eq!(lab.holds(&simulator).await[0]["spec"]["holder"]["name"], "flow");
    }
}
