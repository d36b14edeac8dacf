//! A leader stops at each write of a reset, and that write lands after another leader has done the rest.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::*;
use crate::faults::{Proxied, bare_sandbox_with};
use crate::support::proxy::{Fault, Stall};

/// Devices, each named by how its reset ends and the write at which the leader stops.
const RIGS: [&str; 9] = ["good0", "good1", "good2", "good3", "good4", "good5", "bad4", "bad5", "bad6"];

#[tokio::test]
async fn no_reset_is_skipped_or_run_twice_and_no_dirty_rig_goes_out() {
    let lab = Lab::on(bare_sandbox_with(|options| options.controller_manager_flags = Some(Vec::new())).await).await;
    tokio::join!(lab.node("n", json!({})), template(&lab));
    let pool = merged(json!({"devices": RIGS.map(|rig| json!({"name": rig}))}), with_reset(&lab, json!({})));
    let pool = lab.pool("rigs", pool).await;
    let flags = strings(&["--reset-jobs"]);
    let old = Proxied::start_with(&lab, &flags, |proxy| proxy.always("GET /podtemplates", Fault::Refuse(403))).await;
    lab.until(&pool, "the missing right", |pool| Lab::condition(pool, "ResetReady")["status"] == "False").await;
    old.proxy.heal();
    let first = immediate(&lab, "first", &pool, json!({"count": RIGS.len()})).await;
    until_allocated(&lab, &first).await;
    let mut next = BTreeMap::new();
    for rig in RIGS {
        next.insert(
            rig,
            immediate(&lab, &format!("next-{}", next.len()), &pool, json!({"selector": format!("name={rig}")})).await,
        );
    }

    let stalls = RIGS.map(|rig| {
        let (stall, writes) = (Stall::default(), Mutex::new(0));
        let (fault, last) = (Fault::Stall(stall.clone()), rig[rig.len() - 1..].parse::<u32>().unwrap());
        old.proxy.rule(move |call| {
            let is_step = ["PATCH", "POST", "DELETE"].iter().any(|method| call.is(&format!("{method} {rig}")))
                && ["/holds", "/jobs", "/pooltaints"].iter().any(|part| call.path.contains(part))
                && !call.path.contains("dryRun");
            let mut writes = writes.lock();
            *writes += u32::from(is_step);
            (is_step && *writes > last).then(|| if *writes == last + 1 { fault.clone() } else { Fault::Refuse(503) })
        });
        stall
    });
    let runs = Mutex::new(BTreeMap::<String, u32>::new());
    let be_the_kubelet = async {
        until("the test to end", || async {
            for pod in resetting(&lab).await {
                let rig = variable(&pod, "_DEVICES");
                assert!(lab.reread(&next[rig]).await["status"]["devices"].is_null(), "{rig} went out during its reset");
                *runs.lock().entry(rig.into()).or_default() += 1;
                end(&lab, &pod, if rig.starts_with("good") { "Succeeded" } else { "Failed" }).await;
            }
            None::<()>
        })
        .await;
    };
    let once_each = BTreeMap::from(RIGS.map(|rig| (rig.to_owned(), 1)));
    let play = async {
        lab.api.delete(&first).await.unwrap();
        futures::future::join_all(stalls.iter().map(Stall::arrived)).await;
        old.replica.process.pause();
        let new = Proxied::start_with(&lab, &flags, |_| {}).await;
        for rig in &RIGS[..6] {
            until_allocated(&lab, &next[rig]).await;
            assert_eq!(runs.lock().get(*rig), Some(&1), "{rig}");
        }
        let failed =
            || async { lab.holds(&pool).await.iter().filter(|hold| hold["spec"]["reset"]["failed"] == true).count() };
        until("three failures", || async { (failed().await == 3).then_some(()) }).await;

        old.replica.process.resume();
        futures::future::join_all(stalls.iter().map(Stall::release)).await;
        until("only the failed Jobs to be left", || async {
            let jobs = lab.api.list("batch/v1", "Job", &lab.id, "").await.unwrap();
            (jobs.len() == 3 && jobs.iter().all(|job| name(job).contains("bad"))).then_some(())
        })
        .await;
        assert!(failed().await == 3 && new.leads().await && resetting(&lab).await.is_empty());
    };
    tokio::select! { () = be_the_kubelet => {}, () = play => {} }
    assert_eq!(*runs.lock(), once_each);
    for (rig, claim) in &next {
        assert_eq!(lab.reread(claim).await["status"]["devices"][0] == *rig, rig.starts_with("good"));
    }
    assert_eq!(lab.api.list("berth.dev/v1", "PoolTaint", "", "").await.unwrap().len(), 3);
}
