//! Objects that were stored under looser schemas, and that today's would refuse.

use super::*;

fn loosen(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.retain(|key, _| key != "pattern" && key != "maximum");
            fields.values_mut().for_each(loosen);
        }
        Value::Array(items) => items.iter_mut().for_each(loosen),
        _ => {}
    }
}

#[tokio::test]
async fn a_pool_from_a_looser_schema_serves_and_can_be_changed_and_deleted() {
    let lab = Lab::private(|options| options.scheduler = false).await;
    let node = lab.node("n", json!({})).await;
    let strict = definitions(&lab).await.into_iter().find(|each| name(each) == "pools.berth.dev").unwrap();
    let mut loose = strict["spec"].clone();
    loosen(&mut loose);
    let odd = json!({"name": "a\u{202e}\u{9b}b", "attributes": {"note": "x\0y"}});
    let rigs = pool("rigs", json!({"devices": [odd], "maxPerNamespace": 9_999_999_999_u64}));
    let seats = pool("seats", json!({"capacity": 1, "env": {"KEY": "x\0y"}}));
    lab.api.patch(&strict, json!({"spec": loose})).await.unwrap();
    for pool in [&rigs, &seats] {
        until("the looser schema", || async { lab.api.create(pool).await.ok() }).await;
    }
    lab.api.patch(&strict, json!({"spec": strict["spec"]})).await.unwrap();
    let another = pool("another", rigs["spec"].clone());
    until("today's schema", || async { lab.api.dry_run(&another).await.err() }).await;

    let refusal = lab.api.dry_run(&lab.pod_asking("pod", &[(&seats, 1)], json!({}))).await.unwrap_err();
    assert_contains(refusal, "KEY in the env of pool seats holds a NUL");
    for (pool, change) in [(&rigs, json!({"devices": [{"name": "new"}, odd]})), (&seats, json!({"capacity": 2}))] {
        lab.api.patch(pool, json!({"metadata": {"labels": {"a": "b"}}, "spec": change})).await.unwrap();
        assert_eq!(lab.until_observed(pool).await["status"]["capacity"], 2);
    }

    let pod = lab.ask("pod", &rigs, 2).await;
    let extender = lab.extender(lab.sandbox.berth());
    until("the bind", || async {
        (extender.post("/bind", &binding(&pod, name(&node))).await["Error"] == "").then_some(())
    })
    .await;
    let pod = lab.reread(&pod).await;
    assert_eq!(devices(&pod, &rigs), "new,a\u{202e}\u{9b}b");
    assert_eq!(pod["metadata"]["annotations"]["rigs.attributes.berth.dev/note"], ",x%00y");
    lab.until_event(&pod, "Allocated", r"new,a\u{202e}\u{9b}b").await;
    let log = lab.sandbox.berth().process.log();
    assert!(log.contains(r"a\u202e\u009bb") && !log.contains(['\u{202e}', '\u{9b}']), "{log:?}");

    for pool in [&rigs, &seats] {
        lab.api.delete(pool).await.unwrap();
        lab.until_gone(pool).await;
    }
}
