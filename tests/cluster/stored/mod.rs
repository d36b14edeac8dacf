//! Objects as earlier releases stored them, each set in a file named after its commit. Add files; never edit one.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;

use crate::operator::{account, run};
use crate::support::*;

/// Puts the objects into a cluster with no Berth, and checks that no field is lost. Returns the pods by name.
async fn load(file: &str) -> (Lab, HashMap<String, Value>) {
    let lab = Lab::on(crate::faults::bare_sandbox().await).await;
    lab.create(berth::sandbox::pretend_node("node-1")).await;
    // The sandbox's Berth may have begun a history before it was stopped.
    let page = json!({"apiVersion": "berth.dev/v1", "kind": "HistoryPage", "metadata": {"name": "current"}});
    lab.api.delete(&page).await.unwrap();
    let (mut uids, mut pods) = (HashMap::<String, String>::new(), HashMap::new());
    for stored in serde_json::from_str::<Vec<Value>>(file).unwrap() {
        // The API server gives new UIDs, and objects refer only to those before them.
        let renamed = uids.iter().fold(stored.to_string(), |json, (old, new)| json.replace(old, new));
        let stored: Value = serde_json::from_str(&renamed).unwrap();
        let mut object = merged(stored.clone(), json!({"metadata": {"resourceVersion": null, "uid": null}}));
        let is_pod = stored["kind"] == "Pod";
        let node = stored["spec"]["nodeName"].as_str().filter(|_| is_pod);
        if node.is_some() {
            // Policy admits no pod that is bound already, or that has its units.
            object["spec"]["nodeName"] = Value::Null;
            if !stored["metadata"]["annotations"]["berth.dev/assigned-at"].is_null() {
                object["metadata"]["annotations"] = Value::Null;
            }
        }
        let mut object = lab.create(object).await;
        if let Some(node) = node {
            let metadata = json!({"name": name(&object), "annotations": stored["metadata"]["annotations"]});
            let binding =
                json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": node}});
            lab.api.post(&object, "binding", &binding).await.unwrap();
        }
        if stored["status"].is_object() {
            object = lab.api.patch_status(&object, stored["status"].clone()).await.unwrap();
        }
        assert_has(&object["spec"], &stored["spec"]);
        uids.insert(text(&stored["metadata"]["uid"]).into(), text(&object["metadata"]["uid"]).into());
        if is_pod {
            pods.insert(name(&object).to_owned(), object);
        } else {
            // Not for pods, the fields of whose status depend on the release of Kubernetes.
            assert_has(&object["status"], &stored["status"]);
        }
    }
    (lab, pods)
}

/// The schema may have added defaults.
#[track_caller]
fn assert_has(whole: &Value, part: &Value) {
    match (whole, part) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, value)| assert_has(&whole[key], value))
        }
        (Value::Array(all), Value::Array(items)) if all.len() == items.len() => {
            all.iter().zip(items).for_each(|(whole, part)| assert_has(whole, part))
        }
        (_, Value::Null) => {}
        _ => assert_eq!(whole, part),
    }
}

/// Its 90 days would otherwise run out, and this test with them.
async fn keep_history_for_ever(lab: &Lab) {
    let page = lab.api.get("berth.dev/v1", "HistoryPage", "", "current").await.unwrap().unwrap();
    let packed = BASE64_STANDARD.decode(text(&page["spec"]["content"])).unwrap();
    let head = merged(serde_json::from_reader(DeflateDecoder::new(&packed[..])).unwrap(), json!({"keptDays": 3_650}));
    let mut packed = DeflateEncoder::new(Vec::new(), flate2::Compression::default());
    serde_json::to_writer(&mut packed, &head).unwrap();
    lab.api.patch(&page, json!({"spec": {"content": BASE64_STANDARD.encode(packed.finish().unwrap())}})).await.unwrap();
}

/// Starts Berth and a scheduler.
async fn serve(lab: &Lab) -> Process {
    let berth = lab.sandbox.berth();
    berth.process.restart().unwrap();
    berth.ready().await.unwrap();
    until("the replica to lead", || async { (metric(berth, "berth_leader").await == 1.0).then_some(()) }).await;
    assert_eq!(metric(berth, "berth_uncounted_units").await, 0.0);
    assert_eq!(json_of(lab.berth(&["status", "-o", "json"]).await)["undecodable"], json!([]));
    lab.sandbox.plane().start_scheduler(&lab.sandbox.scheduler_config(berth)).unwrap()
}

fn json_of(printed: Result<String, String>) -> Value {
    serde_json::from_str(&printed.unwrap()).unwrap()
}

async fn used(lab: &Lab, pool: &str) -> f64 {
    metric(lab.sandbox.berth(), &format!("berth_pool_used_units{{pool=\"{pool}\"")).await
}

fn given<'a>(pod: &'a Value, pool: &str) -> &'a str {
    text(&pod["metadata"]["annotations"][format!("devices.berth.dev/{pool}")])
}

#[tokio::test]
async fn what_308f4b6_stored_opens_whole_and_is_served() {
    let (lab, pods) = load(include_str!("308f4b6.json")).await;
    let _scheduler = serve(&lab).await;
    for pool in ["slots", "hosts", "rigs"] {
        assert_eq!(used(&lab, pool).await, 1.0, "{pool}");
    }
    lab.finish(&pods["holder"]).await;
    assert_eq!(given(&lab.until_bound(&pods["waiter"]).await, "rigs"), "Rig_A");
}

#[tokio::test]
async fn what_20d003f_stored_opens_whole_and_is_served() {
    let (lab, pods) = load(include_str!("20d003f.json")).await;
    keep_history_for_ever(&lab).await;
    let usage = json_of(lab.berth(&["usage", "--since=3650d", "-o", "json"]).await);
    let holds: u64 = usage["rows"].as_array().unwrap().iter().map(|row| row["holds"].as_u64().unwrap()).sum();
    assert_eq!(holds, 3_482, "as that release's own `berth usage` counted them");
    let busiest = usage["rows"].as_array().unwrap().iter().max_by_key(|row| row["holds"].as_u64()).unwrap();
    let pool = json!({"apiVersion": "berth.dev/v1", "kind": "Pool", "metadata": {"name": busiest["pool"]}});
    if lab.api.reread(&pool).await.unwrap().is_none() {
        lab.create(merged(pool, json!({"spec": {"capacity": 12}}))).await;
    }
    let replay = json_of(lab.berth(&["what-if", text(&busiest["pool"]), "--since=3650d", "-o", "json"]).await);
    assert!(replay["holds"].as_u64() >= busiest["holds"].as_u64(), "{replay}");

    // Only the summary tells this account who holds what.
    let rules =
        json!([{"apiGroups": ["berth.dev"], "resources": ["pools", "poolsummaries"], "verbs": ["get", "list"]}]);
    let kubeconfig = account(&lab, "reader", rules).await;
    let status = json_of(run(&kubeconfig, &["status", "early", "-o", "json"]).await);
    let team = &status["pools"][0]["shares"][0];
    assert_eq!((&team["namespace"], &team["used"]), (&json!("default"), &json!(80)), "{status}");

    let _scheduler = serve(&lab).await;
    for (pool, units) in
        [("slots", 1.0), ("hosts", 1.0), ("benches", 1.0), ("early", 80.0), ("counted", 2.0), ("flashed", 1.0)]
    {
        assert_eq!(used(&lab, pool).await, units, "{pool}");
    }
    for holder in ["holder", "assigned"] {
        lab.finish(&pods[holder]).await;
    }
    assert_eq!(given(&lab.until_bound(&pods["waiter"]).await, "benches"), "Rig_A");
    // It is older than the Claim that waits for the same tokens.
    lab.until_bound(&pods["gated"]).await;
}
