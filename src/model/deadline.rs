//! When a taint makes a device's holder go.

use jiff::{SignedDuration, Timestamp};

use crate::api::taint::{NO_EXECUTE, Taint, Toleration};

/// `None` means never: the taint does not evict, or is tolerated for longer than a date can say.
pub fn deadline<'a>(
    taint: &Taint,
    since: Timestamp,
    tolerations: impl IntoIterator<Item = &'a Toleration>,
) -> Option<Timestamp> {
    if taint.effect != NO_EXECUTE {
        return None;
    }
    let mut shortest: Option<i64> = None;
    for toleration in tolerations.into_iter().filter(|toleration| toleration.tolerates(taint)) {
        let seconds = toleration.toleration_seconds?.max(0);
        shortest = Some(shortest.map_or(seconds, |shortest| shortest.min(seconds)));
    }
    since.checked_add(SignedDuration::from_secs(shortest.unwrap_or(0))).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn seconds_left(effect: &str, tolerations: Value) -> Option<i64> {
        let taint = Taint { key: "k".into(), value: "v".into(), effect: effect.into(), ..Default::default() };
        let tolerations: Vec<Toleration> = serde_json::from_value(tolerations).unwrap();
        deadline(&taint, Timestamp::from_second(1_000).unwrap(), &tolerations).map(|due| due.as_second() - 1_000)
    }

    #[test]
    fn only_no_execute_evicts() {
        assert_eq!(seconds_left("NoExecute", json!([])), Some(0));
        for effect in ["NoSchedule", "None", "", "noexecute", "Future"] {
            assert_eq!(seconds_left(effect, json!([])), None, "{effect}");
        }
    }

    #[test]
    fn tolerations_set_the_time() {
        let timed = |seconds: i64| json!({"key": "k", "operator": "Exists", "tolerationSeconds": seconds});
        for (tolerations, expected) in [
            (json!([{"key": "k", "value": "v", "effect": "NoExecute"}]), None),
            (json!([{"key": "k", "value": "v"}]), None),
            (json!([{"operator": "Exists"}]), None),
            (json!([{"key": "k", "value": "other"}]), Some(0)),
            (json!([{"key": "other", "operator": "Exists"}]), Some(0)),
            (json!([{"key": "k", "operator": "Exists", "effect": "NoSchedule"}]), Some(0)),
            (json!([{"key": "k", "operator": "Gt", "value": "v"}]), Some(0)),
            (json!([timed(60), timed(30), timed(90)]), Some(30)),
            (json!([timed(60), {"operator": "Exists"}]), None),
            (json!([timed(-5)]), Some(0)),
            (json!([timed(i64::MIN)]), Some(0)),
            (json!([timed(10_000_000_000)]), Some(10_000_000_000)),
            (json!([timed(i64::MAX)]), None),
        ] {
            assert_eq!(seconds_left("NoExecute", tolerations.clone()), expected, "{tolerations}");
        }
    }
}
