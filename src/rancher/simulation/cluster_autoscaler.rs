//! cluster-autoscaler's main loop, as far as a provider can tell: what it calls, when, and which answers cost it
//! the rest of the loop. Each pod fills a node, and a node is ready once it exists.
//!
//! The tests on a real API server use this file too, so it imports nothing of Berth's.

use std::collections::{BTreeMap, BTreeSet};

/// Seconds on the autoscaler's own clock.
pub type Time = i64;

const PROVISION_TIME: Time = 15 * 60;
const INSTANCES_REFRESH: Time = 2 * 60;
const UNNEEDED_TIME: Time = 10 * 60;
const FIRST_BACKOFF: Time = 5 * 60;
const LONGEST_BACKOFF: Time = 30 * 60;

/// One minor release for each way in which the loop has worked.
pub const RELEASES: [u32; 3] = [30, 35, 36];

pub struct Group {
    pub id: String,
    pub min: i64,
    pub max: i64,
}

#[derive(Clone)]
pub struct Instance {
    pub id: String,
    pub creating: bool,
    pub deleting: bool,
    pub error: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    pub provider_id: String,
    /// From the node's annotation. The stand-in for an instance without a node has none.
    pub machine: Option<String>,
}

pub trait Provider {
    /// `Refresh`, then `NodeGroups`.
    async fn refresh(&mut self) -> Vec<Group>;
    async fn target(&mut self, group: &str) -> i64;
    async fn instances(&mut self, group: &str) -> Vec<Instance>;
    async fn group_for(&mut self, node: &Node) -> Option<String>;
    async fn resize(&mut self, group: &str, delta: i64) -> Result<(), String>;
    async fn delete(&mut self, group: &str, nodes: &[Node]) -> Result<(), String>;
}

#[derive(Default)]
pub struct Cluster {
    pub nodes: Vec<Node>,
    /// The nodes that have no pod.
    pub idle: Vec<Node>,
    /// For each pod that fits no node, the groups whose nodes would take it.
    pub pending: Vec<Vec<String>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    /// Why the loop ended before it came to scaling.
    pub cut_short: Option<&'static str>,
    /// The calls that failed, each with its error.
    pub refused: Vec<String>,
}

pub struct Loop {
    release: u32,
    /// `--max-node-provision-time`
    pub provision_time: Time,
    groups: BTreeMap<String, Record>,
    instances_refreshed: Time,
    idle_since: BTreeMap<Node, Time>,
    /// A drain takes time, so the deletion comes after the decision.
    draining: Option<(String, Node)>,
    refused: Vec<String>,
}

#[derive(Default)]
struct Record {
    cached: Option<Vec<Instance>>,
    target: i64,
    registered: i64,
    unregistered_since: BTreeMap<String, Time>,
    failed: BTreeSet<String>,
    /// The machines asked for, and the deadline.
    request: Option<(i64, Time)>,
    /// The registered and the target size, and since when they have been so.
    incorrect: Option<((i64, i64), Time)>,
    backoff: Time,
    backed_off_until: Time,
}

impl Record {
    /// What began before `overdue` has had its time to become a node.
    fn long_unregistered(&self, overdue: Time) -> Vec<Node> {
        let old = self.unregistered_since.iter().filter(|(_, since)| **since < overdue);
        old.map(|(id, _)| stand_in(id)).collect()
    }

    fn upcoming(&self, overdue: Time) -> i64 {
        self.target - self.registered - self.long_unregistered(overdue).len() as i64
    }

    fn back_off(&mut self, now: Time) {
        if now >= self.backed_off_until {
            self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        }
        self.backed_off_until = now + self.backoff;
    }
}

fn stand_in(instance: &str) -> Node {
    Node { provider_id: instance.into(), machine: None }
}

impl Loop {
    pub fn new(release: u32) -> Self {
        let (groups, idle_since, refused) = Default::default();
        Self {
            release,
            provision_time: PROVISION_TIME,
            groups,
            instances_refreshed: 0,
            idle_since,
            draining: None,
            refused,
        }
    }

    pub async fn run_once(&mut self, provider: &mut impl Provider, cluster: &Cluster, now: Time) -> Outcome {
        let cut_short = self.steps(provider, cluster, now).await.err();
        Outcome { cut_short, refused: std::mem::take(&mut self.refused) }
    }

    async fn steps(&mut self, provider: &mut impl Provider, cluster: &Cluster, now: Time) -> Result<(), &'static str> {
        if let Some((group, node)) = self.draining.take() {
            self.note("scale down", provider.delete(&group, &[node]).await);
        }
        let groups = provider.refresh().await;
        self.take_stock(provider, &groups, cluster, now).await;
        self.remove_unregistered(provider, &groups, now).await;
        self.remove_failed(provider, &groups).await?;
        self.fix_sizes(provider, &groups, now).await?;
        if !self.scale_up(provider, &groups, cluster, now).await {
            self.scale_down(provider, &groups, cluster, now).await;
        }
        Ok(())
    }

    fn note(&mut self, call: &str, outcome: Result<(), String>) -> bool {
        outcome.map_err(|error| self.refused.push(format!("{call}: {error}"))).is_ok()
    }

    fn record(&mut self, group: &Group) -> &mut Record {
        self.groups.entry(group.id.clone()).or_default()
    }

    async fn take_stock(&mut self, provider: &mut impl Provider, groups: &[Group], cluster: &Cluster, now: Time) {
        let overdue = now - self.provision_time;
        let cache_expired = now - self.instances_refreshed >= INSTANCES_REFRESH;
        if cache_expired {
            self.instances_refreshed = now;
        }
        let mut owners = Vec::new();
        for node in &cluster.nodes {
            owners.extend(provider.group_for(node).await);
        }
        for group in groups {
            let record = self.record(group);
            if cache_expired || record.cached.is_none() || record.request.is_some() {
                record.cached = Some(provider.instances(&group.id).await);
            }
            let instances = record.cached.clone().unwrap_or_default();
            record.target = provider.target(&group.id).await;
            record.registered = owners.iter().filter(|owner| **owner == group.id).count() as i64;
            let earlier = std::mem::take(&mut record.unregistered_since);
            for Instance { id, .. } in instances.iter().filter(|instance| !instance.deleting && !instance.error) {
                let has_node = cluster.nodes.iter().any(|node| node.provider_id == *id);
                if !has_node && provider.group_for(&stand_in(id)).await.is_some() {
                    record.unregistered_since.insert(id.clone(), earlier.get(id).copied().unwrap_or(now));
                }
            }

            let arrived = record.upcoming(overdue) <= 0;
            let timed_out = record.request.take_if(|(_, deadline)| arrived || *deadline < now).filter(|_| !arrived);
            let failed: BTreeSet<String> =
                instances.into_iter().filter(|each| each.creating && each.error).map(|each| each.id).collect();
            let newly_failed = failed.difference(&record.failed).count() as i64;
            if timed_out.is_some() || (newly_failed > 0 && record.request.is_some()) {
                record.back_off(now);
            }
            record.request = record.request.map(|(asked, by)| (asked - newly_failed, by)).filter(|(left, _)| *left > 0);
            record.failed = failed;

            let (sizes, unregistered) = ((record.registered, record.target), record.unregistered_since.len() as i64);
            let known = record.registered + unregistered;
            let since = record.incorrect.filter(|(before, _)| *before == sizes).map_or(now, |(_, since)| since);
            record.incorrect = (known > 0 && known < record.target).then_some((sizes, since));

            if let Some((asked, _)) = timed_out.filter(|_| self.release >= 36) {
                self.note("revert", provider.resize(&group.id, -asked).await);
            }
        }
    }

    async fn remove_unregistered(&mut self, provider: &mut impl Provider, groups: &[Group], now: Time) {
        let overdue = now - self.provision_time;
        for group in groups {
            let mut nodes = self.record(group).long_unregistered(overdue);
            nodes.truncate((provider.target(&group.id).await - group.min).max(0) as usize);
            if !nodes.is_empty() {
                self.record(group).cached = None;
                if !self.note("remove unregistered", provider.delete(&group.id, &nodes).await) {
                    return;
                }
            }
        }
    }

    /// Whatever the minimum size.
    async fn remove_failed(&mut self, provider: &mut impl Provider, groups: &[Group]) -> Result<(), &'static str> {
        let (oldest, mut removed) = (self.release == 30, false);
        for group in groups {
            let nodes: Vec<Node> = self.record(group).failed.iter().map(|id| stand_in(id)).collect();
            for node in nodes.iter().filter(|_| oldest) {
                if provider.group_for(node).await.is_none() {
                    self.groups.values_mut().for_each(|record| record.cached = None);
                    return Err("a failed instance has no group");
                }
            }
            if !nodes.is_empty() {
                let done = self.note("remove failed", provider.delete(&group.id, &nodes).await);
                let record = self.record(group);
                record.target = provider.target(&group.id).await;
                record.cached.take_if(|_| done || oldest);
                removed |= done;
            }
        }
        if removed && oldest { Err("failed instances were removed") } else { Ok(()) }
    }

    /// Whatever the minimum size. Success ends the loop as failure does.
    async fn fix_sizes(
        &mut self,
        provider: &mut impl Provider,
        groups: &[Group],
        now: Time,
    ) -> Result<(), &'static str> {
        let (mut outcome, overdue) = (Ok(()), now - self.provision_time);
        for group in groups {
            let lasting = self.record(group).incorrect.filter(|(_, since)| *since < overdue);
            if let Some(((registered, target), _)) = lasting {
                if !self.note("fix size", provider.resize(&group.id, registered - target).await) {
                    return Err("a size could not be fixed");
                }
                outcome = Err("a size was fixed");
            }
        }
        outcome
    }

    /// Grows the first group that would help, and says whether it tried.
    async fn scale_up(&mut self, provider: &mut impl Provider, groups: &[Group], cluster: &Cluster, now: Time) -> bool {
        let (mut pending, release, time) = (cluster.pending.clone(), self.release, self.provision_time);
        for group in groups {
            let record = self.record(group);
            let trusted = release < 36 || (record.request.is_some() && now >= record.backed_off_until);
            let mut room = if trusted { record.upcoming(now - time) } else { 0 };
            pending.retain(|fits| {
                let placed = room > 0 && fits.contains(&group.id);
                room -= i64::from(placed);
                !placed
            });
        }
        for group in groups {
            let wanted = pending.iter().filter(|fits| fits.contains(&group.id)).count() as i64;
            let delta = wanted.min(group.max - provider.target(&group.id).await);
            if delta > 0 && now >= self.record(group).backed_off_until {
                let done = self.note("scale up", provider.resize(&group.id, delta).await);
                let record = self.record(group);
                if done {
                    record.request = Some((record.request.map_or(0, |(asked, _)| asked) + delta, now + time));
                } else {
                    record.back_off(now);
                }
                return true;
            }
        }
        false
    }

    async fn scale_down(&mut self, provider: &mut impl Provider, groups: &[Group], cluster: &Cluster, now: Time) {
        self.idle_since.retain(|node, _| cluster.idle.contains(node));
        for node in &cluster.idle {
            if now - *self.idle_since.entry(node.clone()).or_insert(now) <= UNNEEDED_TIME {
                continue;
            }
            let owner = provider.group_for(node).await;
            let Some(group) = groups.iter().find(|group| Some(&group.id) == owner.as_ref()) else { continue };
            if provider.target(&group.id).await > group.min {
                self.idle_since.remove(node);
                self.draining = Some((group.id.clone(), node.clone()));
                return;
            }
        }
    }
}
