//! Seeded mutation of good requests and quantities. Debug builds panic on overflow, so that shows too.

use fastrand::Rng;

use super::*;
use crate::model::quantity::Quantity;

fn rounds() -> u64 {
    std::env::var("BERTH_FUZZ_ROUNDS").map_or(4_000, |text| text.parse().unwrap())
}

fn awkward_value(random: &mut Rng) -> Value {
    let texts =
        ["", "-1", "0", "513", "9Ei", "1e99", "0.5", "seats", "bench", "bench,,bench", "a/../b", "é\u{0}\n", "Gt"];
    match random.u8(..12) {
        0 => Value::Null,
        1 => json!([]),
        2 => json!({}),
        3 => json!([null, {}, [[]]]),
        4 => json!(random.choice([i64::MIN, -1, 0, i32::MAX.into(), i64::MAX])),
        5 => json!(random.choice([1e308, -0.5])),
        6 => json!("é".repeat(random.usize(..400))),
        7 => json!(random.choice(["-009999-01-02T01:59:59Z", "9999-12-30T22:00:00Z", "18446744073709551615"])),
        _ => json!(random.choice(texts)),
    }
}

/// Replaces, removes, repeats or adds one value somewhere in the tree.
fn mutate(value: &mut Value, random: &mut Rng) {
    let keys =
        ["berth.dev/claims", "berth.dev/seats", "berth.dev/", "berth.dev/managed", "resourceVersion", "nodeName"];
    match (value, random.u8(..16)) {
        (Value::Object(fields), 0) => drop(fields.insert(random.choice(keys).unwrap().into(), awkward_value(random))),
        (Value::Object(fields), 1) => fields.retain(|_, _| random.u8(..4) > 0),
        (Value::Object(fields), 3..) if !fields.is_empty() => {
            let index = random.usize(..fields.len());
            mutate(fields.values_mut().nth(index).unwrap(), random);
        }
        (Value::Array(items), 0..3) => items.extend(items.clone()),
        (Value::Array(items), 3..) if !items.is_empty() => mutate(random.choice(items).unwrap(), random),
        (value, _) => *value = awkward_value(random),
    }
}

fn garble(bytes: &mut Vec<u8>, alphabet: &[u8], random: &mut Rng) {
    let at = random.usize(..=bytes.len());
    let end = (at + random.usize(..4)).min(bytes.len());
    let byte = *random.choice(alphabet).unwrap();
    match random.u8(..8) {
        0 => bytes.truncate(at),
        1 => drop(bytes.splice(at..at, vec![byte; random.usize(..300)])),
        _ => drop(bytes.splice(at..end, [byte])),
    }
}

#[tokio::test(start_paused = true)]
async fn every_mangled_request_is_answered_in_the_protocols_own_form() {
    let routes = Routes::start().await;
    let by_name = json!({"Pod": pod("1"), "NodeNames": ["n1", "unknown"]});
    let whole = json!({"Pod": pod("2"), "Nodes": {"items": [crate::sandbox::pretend_node("n1")]}});
    let mut admitted = pod("1");
    admitted["spec"]["containers"][0]["resources"]["limits"]["berth.dev/managed"] = "0".into();
    admitted["metadata"]["annotations"] = json!({"berth.dev/copied-annotations": "1", "berth.dev/claim": "é"});
    let update = json!({"request": {"uid": "1", "operation": "UPDATE", "object": pod("1"), "oldObject": admitted}});
    let good = [
        (WEBHOOK, update),
        ("/warn", review(admitted)),
        (WEBHOOK, review(pod("1"))),
        ("/filter", by_name.clone()),
        ("/filter", whole.clone()),
        ("/prioritize", by_name),
        ("/unsuitable-nodes", whole),
        ("/preempt", json!({"Pod": pod("1"), "NodeNameToMetaVictims": {"n1": {"Pods": [{"UID": "other"}]}}})),
        ("/bind", json!({"PodName": "pod", "PodNamespace": "a", "PodUID": "uid-4", "Node": "n1"})),
    ];
    let mut accepted = [0; 9];
    for seed in 0..rounds() {
        let mut random = Rng::with_seed(seed);
        let index = random.usize(..good.len());
        let (route, mut request) = good[index].clone();
        (0..random.u8(..4)).for_each(|_| mutate(&mut request, &mut random));
        let mut bytes = request.to_string().into_bytes();
        if random.u8(..4) == 0 {
            garble(&mut bytes, b"{}[]\",:\\u09e-\xff\0", &mut random);
        }
        let (status, reply) = routes.post(route, bytes).await;
        let (well_formed, passed) = match route {
            WEBHOOK | "/warn" => (reply["response"]["allowed"].is_boolean(), reply["response"]["allowed"] == true),
            "/prioritize" if status == 200 => (reply.is_array(), true),
            "/preempt" if status == 200 => (reply["NodeNameToMetaVictims"].is_object(), true),
            _ => (reply["Error"].as_str().is_some_and(|error| !error.contains("panicked")), reply["Error"] == ""),
        };
        assert!(well_formed && matches!(status, 200 | 400), "seed {seed}: {route} answered {status} {reply}");
        accepted[index] += u64::from(passed);
    }
    assert_eq!(routes.replica.dead_task(), None);
    // Otherwise the mutations would test nothing but the first line of each decoder, or nothing at all.
    assert!(accepted.iter().all(|count| (rounds() / 80..rounds() / 9).contains(count)), "{accepted:?}");
}

#[test]
fn a_mangled_quantity_is_refused_or_read_as_floating_point_would_read_it() {
    let suffixes = [("Ki", 1024.0), ("Gi", 2f64.powi(30)), ("Ei", 2f64.powi(60)), ("m", 1e-3), ("k", 1e3), ("", 1.0)];
    let mut compared = 0;
    for seed in 0..rounds() * 10 {
        let mut random = Rng::with_seed(seed);
        let good = ["1", "500m", "1.5Gi", "-2e3", "9223372036854775807", "0.000000001Ei", "1e-2147483648", "+.5k"];
        let mut bytes = random.choice(good).unwrap().as_bytes().to_vec();
        (0..random.u8(1..4)).for_each(|_| garble(&mut bytes, b"00199..eE+-KGimk \xc3", &mut random));
        let text = String::from_utf8_lossy(&bytes);
        let Ok(mut quantity) = text.parse::<Quantity>() else { continue };
        let read = |(suffix, scale): &(&str, f64)| Some(text.trim().strip_suffix(suffix)?.parse::<f64>().ok()? * scale);
        if let Some(expected) = suffixes.iter().find_map(read).map(|units| (units * 1e3).clamp(-9.3e18, 9.3e18)) {
            let tolerance = if expected.abs() > 9.2e18 { 1e17 } else { 1.001 + expected.abs() * 1e-12 };
            assert!((quantity.millis() as f64 - expected).abs() <= tolerance, "{text:?} was read as {quantity:?}");
            compared += 1;
        }
        let before = quantity.units();
        quantity += quantity;
        assert!(quantity.units().abs() >= before.abs(), "{text:?} shrank when doubled");
    }
    assert!(compared > rounds());
}
