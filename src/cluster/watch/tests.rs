//! A watch against a server that gives its replies from a script, and then hangs.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, Uri, header};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::*;
use crate::api::path::PODS;

struct Nothing;

impl Sink for Nothing {
    type Object = IgnoredAny;

    fn apply(&mut self, _: IgnoredAny) {}

    fn delete(&mut self, _: &Meta) {}

    fn retain(&mut self, _: &Listed) {}
}

/// The kind of call that gets the reply: `list`, `watch` or `probe`.
type Step = (&'static str, Response);

fn object((uid, version): (&str, u64)) -> Value {
    json!({"metadata": {"name": uid, "uid": uid, "resourceVersion": Version(version)}})
}

fn listing(version: u64, objects: &[(&str, u64)]) -> Step {
    let items: Vec<Value> = objects.iter().copied().map(object).collect();
    ("list", json!({"metadata": {"resourceVersion": Version(version)}, "items": items}).to_string().into_response())
}

fn events(events: &[(&str, &str, u64)]) -> Step {
    let line = |(kind, uid, version): &(&str, &str, u64)| json!({"type": kind, "object": object((uid, *version))});
    ("watch", events.iter().map(|event| format!("{}\n", line(event))).collect::<String>().into_response())
}

fn refusal(call: &'static str, code: u16, retry_after: &'static str) -> Step {
    (call, (StatusCode::from_u16(code).unwrap(), [(header::RETRY_AFTER, retry_after)]).into_response())
}

/// Whether the watch ended within 9 s, and its lists and watches, each with the millisecond when it came.
async fn play(script: Vec<Step>) -> (bool, Vec<(&'static str, u128)>) {
    play_for(Check::new("pods"), script).await
}

async fn play_for(check: Check, script: Vec<Step>) -> (bool, Vec<(&'static str, u128)>) {
    let (script, calls) = (Arc::new(Mutex::new(VecDeque::from(script))), Arc::new(Mutex::new(Vec::new())));
    let (made, began) = (calls.clone(), Instant::now());
    let server = Router::new().fallback(async move |uri: Uri| {
        let call = match uri.query().unwrap_or_default() {
            "limit=1" => "probe",
            query if query.contains("watch=true") => "watch",
            _ => "list",
        };
        made.lock().extend((call != "probe").then(|| (call, began.elapsed().as_millis())));
        let reply = script.lock().pop_front_if(|step| step.0 == call);
        match reply {
            Some((_, reply)) => reply,
            None => std::future::pending().await,
        }
    });
    let client = ApiClient::new(kube::Client::new(server, "default"));
    let ended = timeout(Duration::from_secs(9), watch(client, PODS.all(""), Nothing, check.clone())).await.is_ok();
    assert_eq!(check.is_synced(), !ended);
    (ended, calls.lock().clone())
}

#[tokio::test(start_paused = true)]
async fn it_ends_only_on_a_list_that_contradicts_its_past() {
    for (version, objects, ends) in [
        (20, &[("kept", 1), ("changed", 11)][..], false),
        (99, &[("changed", 21), ("new", 22)], false),
        (19, &[("kept", 1), ("changed", 11)], true),
        (99, &[("kept", 1), ("changed", 2)], true),
        (99, &[("deleted", 3)], true),
        (99, &[("unheard-of", 20)], true),
    ] {
        let script = vec![
            listing(10, &[("kept", 1), ("changed", 2), ("deleted", 3)]),
            events(&[("MODIFIED", "changed", 11), ("DELETED", "deleted", 12), ("BOOKMARK", "", 20)]),
            refusal("watch", 503, ""),
            listing(version, objects),
        ];
        assert_eq!(play(script).await.0, ends, "{objects:?} at {version}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_does_not_resume_in_silence_on_a_server_that_is_behind() {
    for (version, ends) in [(20, false), (19, true)] {
        let script = vec![listing(10, &[]), events(&[("BOOKMARK", "", 20)]), ("probe", listing(version, &[]).1)];
        assert_eq!(play(script).await.0, ends);
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttled_watch_waits_as_told_and_does_not_list_again() {
    let script = vec![refusal("list", 429, "2"), listing(10, &[]), refusal("watch", 429, "5")];
    assert_eq!(play(script).await.1, [("list", 0), ("list", 2_000), ("watch", 2_000), ("watch", 7_000)]);
}

#[tokio::test(start_paused = true)]
async fn lists_slow_down_while_their_watches_end_at_once() {
    let (_, calls) = play((0..20).flat_map(|_| [listing(10, &[]), events(&[])]).collect()).await;
    let lists: Vec<u128> = calls.into_iter().filter(|(call, _)| *call == "list").map(|(_, at)| at).collect();
    assert_eq!(lists, [0, 100, 300, 700, 1_500, 3_100, 6_100]);
}

#[tokio::test(start_paused = true)]
async fn one_long_list_is_no_failure_but_a_second_is() {
    let broken_off = || {
        let first_page = json!({"metadata": {"resourceVersion": "30", "continue": "more"}});
        [refusal("list", 503, ""), ("list", first_page.to_string().into_response())]
    };
    for (lists, failing) in [(1, false), (2, true)] {
        let mut script = vec![listing(10, &[]), events(&[("BOOKMARK", "", 20)]), refusal("watch", 503, "")];
        script.extend((0..lists).flat_map(|_| broken_off()));
        let health = crate::cluster::health::Health::default();
        play_for(health.require("pods"), script).await;
        assert_eq!((health.first_failure().is_some(), health.are_current(&["pods"])), (failing, false));
    }
}
