//! The Pool that a replay has in place of the real one.

use smol_str::ToSmolStr;

use super::demand::Demand;
use crate::api::pool::{Device, PoolSpec};

/// As in a Pool.
const MOST_DEVICES: usize = 10_000;

/// Its units are tokens, unless some ask tells devices apart.
pub(super) fn spec_of(rules: &PoolSpec, capacity: u32, demand: &[Demand]) -> PoolSpec {
    let listed =
        rules.devices.as_deref().filter(|all| !all.is_empty() && demand.iter().any(|ask| !ask.selector.is_empty()));
    let devices = listed.map(|listed| resized(listed, MOST_DEVICES.min(capacity as usize)));
    PoolSpec {
        tokens: devices.is_none().then_some(capacity),
        devices,
        order: rules.order,
        shares: rules.shares.clone(),
        half_life_seconds: rules.half_life_seconds,
        max_per_namespace: rules.max_per_namespace,
        max_hold_seconds: rules.max_hold_seconds,
        max_booking_days: Some(3_650),
        preemption: rules.preemption,
        min_run_seconds: rules.min_run_seconds,
        release_delay_seconds: rules.turnaround(),
        // The default is twice the longest hold, which no hold of a replay outlasts.
        collect_seconds: rules.collect_seconds.or(Some(i32::MAX as u32)),
        ..PoolSpec::default()
    }
}

/// Devices are copied or left out at even steps through the list, so that its mix stays.
fn resized(listed: &[Device], size: usize) -> Vec<Device> {
    let copy = |at: usize| {
        let Device { name, attributes, .. } = &listed[at * listed.len() / size];
        let mut attributes = attributes.clone();
        attributes.entry("name".into()).or_insert_with(|| name.to_string());
        Device { name: at.to_smolstr(), attributes, ..Device::default() }
    };
    (0..size).map(copy).collect()
}
