//! Checks selectors, steps, schedules and time limits: a mistake is refused, and what no device or pool allows gets a warning.

use serde::Deserialize;

use crate::Name;
use crate::api::MAX_HOLD_SECONDS;
use crate::api::claim::{ClaimSpec, MOST_SAME};
use crate::api::keys::{HOLD_SECONDS, KEEP_ON_FAILURE, SAME, SELECT_PREFIX, UNTIL_PREFIX};
use crate::model::device_selector::DeviceSelector;
use crate::model::pod::Pod;
use crate::model::shape::{Shape, same_of};
use crate::runtime::Store;
use crate::server::review::{Admitted, Denial, Operation};

/// For a pod that asks. Returns its warnings.
pub fn of_pod(store: &Store, pod: &Pod, shape: &Shape) -> Result<Vec<String>, String> {
    let not_seconds = |key: &str, text: &str| {
        let text = String::from_iter(text.chars().take(40));
        format!("{key} is {text:?}; write a number of seconds from 1 to {MAX_HOLD_SECONDS}, such as \"600\"")
    };
    let own_limit = pod.hold_seconds().map_err(|text| not_seconds(HOLD_SECONDS, text))?;
    let mut warnings = Vec::new();
    if pod.keep_seconds().map_err(|text| not_seconds(KEEP_ON_FAILURE, text))?.is_some()
        && pod.spec.restart_policy != "Never"
    {
        warnings.push(format!(
            "{KEEP_ON_FAILURE} needs restartPolicy: Never, since otherwise the pod runs again and does not fail"
        ));
    }
    if same_of(pod).count() > MOST_SAME || same_of(pod).any(|attribute| attribute.len() > 253) {
        return Err(format!("{SAME} may list up to {MOST_SAME} attributes, with commas between, as in \"bench\""));
    }
    let pools = store.facts(|facts| facts.pools_of(shape));
    warnings.extend(pools.iter().filter_map(|pool| lacking(store, pool, &shape.same)));
    for (key, selector) in pod.metadata.annotations.iter().flatten() {
        let Some(pool) = key.strip_prefix(SELECT_PREFIX) else { continue };
        if shape.units_of(pool) == 0 {
            return Err(format!(
                "{key} selects among pool {pool:?}, of which the pod asks for no units of its own; correct the name, or give its Claim the selector"
            ));
        }
        warnings.extend(
            shortfall(store, pool, selector, shape.units_of(pool)).map_err(|mistake| format!("in {key}, {mistake}"))?,
        );
    }
    for (key, container) in pod.metadata.annotations.iter().flatten() {
        let Some(pool) = key.strip_prefix(UNTIL_PREFIX) else { continue };
        if shape.units_of(pool) == 0 {
            return Err(format!(
                "{key} is about pool {pool:?}, of which the pod asks for no units of its own; correct the name"
            ));
        } else if let Some(cause) = pod.could_run_again(container.trim()) {
            return Err(format!(
                "{key} names the container {:?}, but {cause}",
                String::from_iter(container.chars().take(63))
            ));
        }
    }
    for (pool, _) in shape.all_units() {
        let most =
            store.facts(|facts| facts.pools.get(pool)?.spec.max_hold_seconds).filter(|most| own_limit > Some(*most));
        warnings.extend(most.map(|most| {
            format!("pool {pool} lets a pod have its units for {most} s, which is less than its {HOLD_SECONDS}")
        }));
    }
    Ok(warnings)
}

pub fn of_claim(store: &Store, operation: &Operation) -> Result<Admitted, Denial> {
    #[derive(Deserialize)]
    struct Claim {
        spec: ClaimSpec,
    }
    let claim = match operation {
        Operation::Create(creation) => creation.object::<Claim>(),
        Operation::Update(update) => update.object(),
    };
    // The API server has yet to check the rest, and says better what is wrong with it.
    let Ok(Claim { spec }) = claim else { return Ok(Admitted::default()) };
    let warning = shortfall(store, &spec.pool, &spec.selector, spec.count).map_err(Denial::forbidden)?;
    spec.repeat
        .iter()
        .try_for_each(|repeat| repeat.starts(crate::clock::now()).map(drop))
        .map_err(Denial::forbidden)?;
    let warnings = warning.into_iter().chain(lacking(store, &spec.pool, &spec.same)).collect();
    Ok(Admitted { warnings, ..Admitted::default() })
}

fn lacking(store: &Store, pool: &str, same: &[Name]) -> Option<String> {
    let unrelated = store.facts(|facts| facts.pools.get(pool)?.lacks_any_of(same))?;
    Some(format!("{unrelated}. It will wait until some has"))
}

fn shortfall(store: &Store, pool: &str, selector: &str, count: u32) -> Result<Option<String>, String> {
    if selector.parse::<DeviceSelector>()?.0.is_empty() {
        return Ok(None);
    }
    let found =
        store.facts(|facts| facts.pools.get(pool).map(|entry| entry.catalogue.shortfall(pool, selector.trim(), count)));
    Ok(found.transpose()?.flatten().map(|shortfall| format!("{shortfall}. It will wait until the pool has more")))
}
