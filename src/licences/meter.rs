//! Keeps the Readings of one licence server's Pools current.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::Reader;
use super::stock::Seats;
use crate::Name;
use crate::api::meta::Meta;
use crate::api::outside::{LicenceChoice, OutsideSpec, OutsideStatus};
use crate::api::reading::{LONGEST_REMARK, MAX_HOSTS, Reading, ReadingSpec, short_host};
use crate::api::{Object, POOLS, READINGS};
use crate::backoff::Backoff;
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::health::Check;
use crate::cluster::watch::{Listed, Sink};

/// A slow server is left alone for this many times as long as it took.
const IDLE_FACTOR: u32 = 4;

/// The API server notes the time of a write only to the second.
const STORED_WITHIN: SignedDuration = SignedDuration::from_secs(1);

/// A Reading dated this far past its writing comes from a wrong clock.
const WRONG_CLOCK: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Default, Deserialize)]
struct Spec {
    outside: Option<OutsideSpec>,
}

#[derive(Clone, Default, Deserialize)]
struct Status {
    outside: Option<OutsideStatus>,
}

type Pool = Object<Spec, Status>;

/// What the meter needs of a Pool.
#[derive(Clone, PartialEq)]
struct Target {
    uid: Name,
    feature: Name,
    choice: LicenceChoice,
    source: Name,
    wanted_after: Option<Timestamp>,
}

/// By the Pool's name.
type Targets = BTreeMap<Name, Target>;

pub struct Meter {
    pub client: ApiClient,
    pub server: Name,
    pub reader: Reader,
}

impl Meter {
    /// One report for all the server's Pools. Returns their names.
    pub async fn once(&self) -> Result<Vec<Name>> {
        let pools: Vec<Pool> =
            self.client.list(POOLS.all("")).await.context("cannot list Pools; this needs the role berth-meter")?;
        let targets: Targets = pools.iter().filter_map(|pool| target(&self.server, pool)).collect();
        if targets.is_empty() {
            let servers = pools.iter().filter_map(|pool| Some(&pool.spec.outside.as_ref()?.server));
            let nearest = servers.min_by_key(|real| strsim::osa_distance(&self.server, real));
            let hint = nearest.map_or("give one spec.outside".into(), |real| format!("the nearest is {real}"));
            bail!("no Pool has the outside.server {}; {hint}", self.server);
        }
        let failures = self.read_for(&targets).await?;
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(targets.into_keys().collect())
    }

    /// Reads every `interval`, and sooner when a Pool asks, but never within `shortest` of the last time.
    pub async fn run(&self, interval: Duration, shortest: Duration) -> Result<()> {
        let (sender, mut targets) = watch::channel(None);
        let sink = Watched { server: self.server.clone(), known: Targets::new(), listed: false, sender };
        let follow = crate::cluster::watch::watch(self.client.clone(), POOLS.all(""), sink, Check::new("pools"));
        let backoff = Backoff { first: shortest, longest: interval.max(shortest) };
        let read = async {
            let mut failures = 0;
            loop {
                let known = targets.wait_for(Option::is_some).await?.clone().unwrap_or_default();
                let (began, asked_at) = (Instant::now(), Timestamp::now());
                if known.is_empty() {
                    warn!(server = %self.server, "no Pool has this outside.server, so nothing is read until one does");
                    targets.changed().await?;
                    continue;
                }
                let outcome = self.read_for(&known).await;
                let earliest = began + shortest.max(began.elapsed() * (1 + IDLE_FACTOR)).min(backoff.longest);
                if let Err(error) = &outcome {
                    warn!(server = %self.server, "{error:#}");
                    sleep_until(earliest.max(Instant::now() + backoff.after(failures))).await;
                    failures = failures.saturating_add(1);
                    continue;
                }
                outcome.iter().flatten().for_each(|failure| warn!(server = %self.server, "{failure}"));
                if std::mem::take(&mut failures) > 0 {
                    info!(server = %self.server, "reading again");
                }
                sleep_until(earliest).await;
                let is_wanted = |now: &Option<Targets>| {
                    now.iter().flatten().any(|(name, target)| {
                        let was =
                            known.get(name).filter(|was| (&was.uid, &was.source) == (&target.uid, &target.source));
                        // The first test holds whatever this machine's clock says.
                        was.is_none_or(|was| target.wanted_after > was.wanted_after)
                            || target.wanted_after > Some(asked_at)
                    })
                };
                let _ = tokio::time::timeout_at(began + interval, targets.wait_for(is_wanted)).await;
            }
        };
        tokio::select! {
            () = follow => bail!("the watch of Pools has ended (was etcd restored?); run the meter again"),
            ended = read => ended,
        }
    }

    /// One Pool's failure does not cost the others their readings. Returns what went wrong, unless no Pool got one.
    async fn read_for(&self, targets: &Targets) -> Result<Vec<String>> {
        let (taken_at, report) = self.reader.take().await?;
        let (mut failures, mut seatless) = (Vec::new(), Vec::new());
        for (pool, target) in targets {
            let written = async {
                let seats = report.seats(&target.feature, &target.choice)?;
                self.write(pool, &target.uid, &reading(target, &seats, taken_at)).await?;
                anyhow::Ok(seats.no_seats)
            };
            match written.await {
                Ok(why) => seatless.extend(why.map(|why| format!("no seats for pool {pool}: {why}"))),
                Err(error) => failures.push(format!("no reading for pool {pool}: {error:#}")),
            }
        }
        ensure!(failures.len() < targets.len(), "{}", failures.join("; "));
        Ok([failures, seatless].concat())
    }

    async fn write(&self, pool: &Name, uid: &Name, spec: &ReadingSpec) -> Result<()> {
        let owner = json!({"apiVersion": POOLS.api_version, "kind": POOLS.kind, "name": pool, "uid": uid});
        let metadata = json!({"name": pool, "ownerReferences": [owner]});
        let object =
            json!({"apiVersion": READINGS.api_version, "kind": READINGS.kind, "metadata": metadata, "spec": spec});
        let path = || READINGS.one("", pool);
        let apply = async || {
            let stored: Reading = self.client.apply(path(), "berth-meter", &object).await?;
            // An apply leaves alone what another writer has set.
            let left = [
                ("hosts", stored.spec.hosts.is_some() && spec.hosts.is_none()),
                ("noSeats", stored.spec.no_seats != spec.no_seats),
                ("note", stored.spec.note != spec.note),
            ];
            let nulls =
                BTreeMap::from_iter(left.into_iter().filter_map(|(field, is_left)| is_left.then_some((field, ()))));
            if !nulls.is_empty() {
                self.client.merge::<IgnoredAny>(path(), &json!({"spec": nulls})).await?;
            }
            Ok::<(), ApiError>(())
        };
        let error = match apply().await {
            Err(error) if error.code() == Some(422) => error,
            outcome => return Ok(outcome?),
        };
        match self.client.get::<Reading>(path()).await?.filter(|stored| stored.spec.taken_at > spec.taken_at) {
            Some(stored)
                if stored.spec.taken_at.duration_since(stored.taken_at()) > WRONG_CLOCK
                    && spec.taken_at + STORED_WITHIN >= stored.taken_at() =>
            {
                warn!(%pool, "replacing a Reading that was dated in the future, at {}", stored.spec.taken_at);
                self.client.delete(path(), &stored.metadata.uid).await?;
                Ok(apply().await?)
            }
            Some(stored) => bail!(
                "its Reading of {:.0} is newer than this report of {:.0}; if no other meter writes it, check this machine's clock",
                stored.spec.taken_at,
                spec.taken_at
            ),
            None => Err(error.into()),
        }
    }
}

/// Hosts past the limit are left out, so their seats count as outside.
fn reading(target: &Target, Seats { counts: feature, no_seats, note }: &Seats, taken_at: Timestamp) -> ReadingSpec {
    let short = |text: &Option<String>| text.iter().flat_map(|text| text.chars()).take(LONGEST_REMARK).collect();
    let clamped = |count: u64| count.min(i32::MAX as u64) as u32;
    let hosts = feature.hosts.as_ref().map(|hosts| {
        let mut short: BTreeMap<String, u64> = BTreeMap::new();
        hosts.iter().for_each(|(host, seats)| *short.entry(short_host(host).into()).or_default() += seats);
        short.into_iter().take(MAX_HOSTS).map(|(host, seats)| (host, clamped(seats))).collect()
    });
    ReadingSpec {
        source: target.source.clone(),
        issued: clamped(feature.issued),
        in_use: clamped(feature.in_use),
        taken_at,
        hosts,
        no_seats: short(no_seats),
        note: short(note),
    }
}

fn target(server: &Name, Pool { metadata, spec, status }: &Pool) -> Option<(Name, Target)> {
    let outside = spec.outside.as_ref().filter(|outside| outside.server == *server)?;
    let (feature, choice, source) = (outside.feature.clone(), outside.choice(), outside.source());
    let wanted_after = status.outside.as_ref().and_then(|outside| outside.wanted_after);
    Some((metadata.name.clone(), Target { uid: metadata.uid.clone(), feature, choice, source, wanted_after }))
}

struct Watched {
    server: Name,
    known: Targets,
    listed: bool,
    sender: watch::Sender<Option<Targets>>,
}

impl Watched {
    fn publish(&self) {
        let known = self.listed.then(|| self.known.clone());
        self.sender.send_if_modified(|sent| std::mem::replace(sent, known) != *sent);
    }
}

impl Sink for Watched {
    type Object = Pool;

    fn apply(&mut self, pool: Pool) {
        self.known.remove(&pool.metadata.name);
        self.known.extend(target(&self.server, &pool));
        self.publish();
    }

    fn delete(&mut self, meta: &Meta) {
        self.known.remove(&meta.name);
        self.publish();
    }

    fn retain(&mut self, listed: &Listed) {
        self.known.retain(|_, target| listed.contains(&target.uid));
        self.listed = true;
        self.publish();
    }
}
