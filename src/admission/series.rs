//! A pod that names a recurring booking gets the time of it that is under way, or else the next.

use crate::api::keys::CLAIMS;
use crate::model::pod::Pod;
use crate::runtime::Store;

/// The pod's list of Claims with each series replaced, if it names any.
pub fn resolve(store: &Store, pod: &Pod) -> Result<Option<String>, String> {
    let names = Vec::from_iter(pod.annotation(CLAIMS).unwrap_or_default().split(',').map(str::trim));
    store.facts(|facts| {
        let series =
            |name: &str| facts.claims.get(&pod.metadata.namespace, &name.into()).filter(|it| it.spec.repeat.is_some());
        let time_of = |name: &&str| match series(name).map(|series| facts.claims.times_of(series)).as_deref() {
            None => Ok(name.to_string()),
            Some([time, ..]) => Ok(time.metadata.name.to_string()),
            Some([]) => Err(format!(
                "claim {name} repeats, but none of its times is booked; see `kubectl describe claim {name}`"
            )),
        };
        let resolved = names.iter().any(|name| series(name).is_some()).then(|| names.iter().map(time_of).collect());
        resolved.map(|names: Result<Vec<String>, String>| Ok(names?.join(","))).transpose()
    })
}
