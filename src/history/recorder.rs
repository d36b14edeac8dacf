//! The leader's part: follows Holds from the stored position, and writes the head a few times a minute.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use super::book::{Head, Limits};
use super::shelf::{Shelf, Stored, is_outdated};
use super::span::{AnnotatedHold, Span};
use crate::Name;
use crate::api::HOLDS;
use crate::api::meta::{Meta, Version};
use crate::backoff::Backoff;
use crate::cluster::watch::{self, Listed, Sink};
use crate::runtime::{Context, Store};

const TICK: Duration = Duration::from_secs(1);
/// Between writes, on average. After a quiet time a few may come sooner.
const INTERVAL: Duration = Duration::from_secs(20);
const BURST: u32 = 4;
/// With no change, a write still shows that the open Holds last, or that nothing was missed.
const HEARTBEAT: Duration = Duration::from_secs(60);
const IDLE_HEARTBEAT: Duration = Duration::from_secs(600);
const RETRY: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(300) };
const MOST_OPEN: usize = 5_000;
/// Kept in memory while writes fail.
const MOST_UNWRITTEN: usize = 50_000;

const DEFAULT_DAYS: u32 = 90;
const DEFAULT_MIB: u16 = 32;

#[derive(clap::Args)]
#[group(id = "history")]
pub struct Args {
    /// For how long holds and waits are kept, for `berth usage` and `berth what-if`; 0 records none
    #[arg(long, default_value_t = DEFAULT_DAYS, value_name = "N", value_parser = clap::value_parser!(u32).range(..=3_650))]
    history_days: u32,
    /// The most that history may take in the API server; past that, the oldest detail goes first
    #[arg(long, default_value_t = DEFAULT_MIB, value_name = "N", value_parser = clap::value_parser!(u16).range(4..=256))]
    history_mib: u16,
}

impl Default for Args {
    fn default() -> Self {
        Self { history_days: DEFAULT_DAYS, history_mib: DEFAULT_MIB }
    }
}

impl Args {
    pub(super) fn limits(&self) -> Limits {
        Limits::new(self.history_days, usize::from(self.history_mib) << 20)
    }
}

pub fn start(context: &Context, store: &Store, args: &Args) {
    if args.history_days > 0 {
        let help = "Reads and writes of history that failed.";
        let failures =
            context.metrics.counter("berth_history_failures_total", help, &[]).with_label_values::<&str>(&[]);
        let shelf = Shelf(context.client.clone());
        let recorder =
            Recorder { context: context.clone(), store: store.clone(), shelf, limits: args.limits(), failures };
        context.tasks.spawn("history", recorder.run());
    }
}

struct Recorder {
    context: Context,
    store: Store,
    shelf: Shelf,
    limits: Limits,
    failures: prometheus::Counter,
}

/// What the watch has said since the head was written.
#[derive(Default)]
struct News {
    cursor: Version,
    /// When the watch last spoke.
    heard: i64,
    open: BTreeMap<Name, Span>,
    ended: Vec<Span>,
    gap: Option<(i64, i64)>,
    has_changed: bool,
    /// Half a list must not be stored as if it were of the cursor's moment.
    is_listing: bool,
}

#[derive(Clone)]
struct Feed(Arc<Mutex<News>>);

fn now() -> i64 {
    crate::clock::now().as_second()
}

impl Recorder {
    async fn run(self) {
        let mut failures = 0;
        loop {
            while !self.context.leadership.is_leader() {
                sleep(TICK / 4).await;
            }
            let began = Instant::now();
            let Err(error) = self.lead().await else { continue };
            failures = if began.elapsed() > RETRY.longest { 0 } else { failures };
            // Its own last write may have lost its reply.
            if is_outdated(&error) && failures == 0 {
                debug!("history has another writer, and is read again: {error:#}");
            } else {
                self.report(&error);
            }
            sleep(RETRY.after(failures)).await;
            failures += 1;
        }
    }

    fn report(&self, error: &anyhow::Error) {
        self.failures.inc();
        warn!("cannot record history, and will try again: {error:#}; it needs this release's definitions and roles");
    }

    /// Until another replica leads, or has written.
    async fn lead(&self) -> Result<()> {
        let stored = self.shelf.head().await?;
        let Head { cursor, written, open, .. } = &stored.head;
        let news = News { cursor: *cursor, heard: *written, open: open.clone(), ..News::default() };
        let feed = Feed(Arc::new(Mutex::new(news)));
        tokio::select! {
            () = self.follow(feed.clone()) => Ok(()),
            ended = self.keep_writing(stored, &feed) => ended,
        }
    }

    async fn follow(&self, mut feed: Feed) {
        let (client, path, mut failures) = (&self.context.client, HOLDS.all(""), 0);
        loop {
            let (cursor, began) = (feed.0.lock().cursor, Instant::now());
            if cursor != Version::default() {
                watch::watch_from(client.clone(), path.clone(), feed.clone(), "history", cursor).await;
            }
            feed.0.lock().is_listing = true;
            failures = if began.elapsed() > RETRY.longest { 0 } else { failures };
            loop {
                if failures > 0 {
                    sleep(RETRY.after(failures - 1)).await;
                }
                failures += 1;
                match watch::list(client, &path, &mut feed).await {
                    Ok(_) => break,
                    Err(error) => self.report(&error.into()),
                }
            }
        }
    }

    async fn keep_writing(&self, mut stored: Stored, feed: &Feed) -> Result<()> {
        let (mut failures, mut has_strays) = (0, true);
        // `paid_until` runs ahead of the clock by an interval for each write.
        let (mut last, mut paid_until, mut retry_at) = (Instant::now(), Instant::now(), Instant::now());
        loop {
            sleep(TICK).await;
            if !self.context.leadership.is_leader() {
                return Ok(());
            }
            let may_write = Instant::now() >= retry_at && Instant::now() + INTERVAL * (BURST - 1) >= paid_until;
            let Some((head, taken)) = may_write.then(|| self.next_head(&stored.head, feed, last)).flatten() else {
                continue;
            };
            (last, paid_until) = (Instant::now(), paid_until.max(Instant::now()) + INTERVAL);
            match self.shelf.write(head, stored.version, self.limits).await {
                Err(error) if is_outdated(&error) => return Err(error),
                Err(error) => {
                    self.report(&error);
                    feed.0.lock().has_changed = true;
                    (retry_at, has_strays) = (Instant::now() + RETRY.after(failures), true);
                    failures += 1;
                }
                Ok(written) => {
                    has_strays |= stored.head.pages.iter().any(|page| !written.head.pages.contains(page));
                    (stored, failures) = (written, 0);
                    feed.0.lock().ended.drain(..taken);
                    if has_strays {
                        let swept = self.shelf.sweep(&stored.head).await;
                        has_strays = swept.map_err(|error| self.report(&error.into())).is_err();
                    }
                }
            }
        }
    }

    /// With the number of ended spans that it takes in. `None` if no write is due.
    fn next_head(&self, stored: &Head, feed: &Feed, last_write: Instant) -> Option<(Head, usize)> {
        let mut news = feed.0.lock();
        let heartbeat = if news.open.is_empty() { IDLE_HEARTBEAT } else { HEARTBEAT };
        if news.is_listing || !(news.has_changed || last_write.elapsed() >= heartbeat) {
            return None;
        }
        news.has_changed = false;
        let mut head = Head { cursor: news.cursor, open: news.open.clone(), ..stored.clone() };
        head.recent.extend(news.ended.iter().cloned());
        news.gap.into_iter().for_each(|(from, until)| head.note_gap(from, until));
        let taken = news.ended.len();
        drop(news);
        head.since = if head.since == 0 { now() } else { head.since };
        head.has_more_open = (head.has_more_open || head.open.len() >= MOST_OPEN)
            && self.store.read(|state| state.holds.all().nth(head.open.len()).is_some());
        Some((head, taken))
    }
}

impl News {
    fn end(&mut self, span: Span, time: i64) {
        self.has_changed = true;
        if self.ended.len() >= MOST_UNWRITTEN {
            self.miss(span.start);
        } else if span.is_worth_keeping() {
            self.ended.push(span.ended_by(time));
        }
    }

    fn miss(&mut self, from: i64) {
        let joined = self.gap.filter(|(_, until)| *until + RETRY.longest.as_secs() as i64 >= from);
        self.gap = Some((joined.map_or(from, |(earlier, _)| earlier.min(from)), now()));
    }
}

impl Sink for Feed {
    type Object = AnnotatedHold;

    fn apply(&mut self, hold: AnnotatedHold) {
        let mut news = self.0.lock();
        if news.open.len() < MOST_OPEN || news.open.contains_key(&hold.metadata.uid) {
            let span = hold.span();
            news.has_changed |= news.open.insert(hold.metadata.uid, span.clone()) != Some(span);
        }
    }

    fn delete(&mut self, _: &Meta) {}

    fn delete_whole(&mut self, meta: &Meta, hold: &RawValue) {
        let mut news = self.0.lock();
        let last = serde_json::from_str::<AnnotatedHold>(hold.get()).ok().map(|hold| hold.span());
        if let Some(span) = last.or(news.open.remove(&meta.uid)) {
            news.end(span, now());
        }
    }

    /// The Holds that went unseen are taken to have ended when the watch last spoke.
    fn retain(&mut self, listed: &Listed) {
        let mut news = self.0.lock();
        let gone = Vec::from_iter(news.open.extract_if(.., |uid, _| !listed.contains(uid)));
        let heard = news.heard;
        gone.into_iter().for_each(|(_, span)| news.end(span, heard));
        if news.cursor != Version::default() {
            news.miss(heard);
        }
        (news.cursor, news.is_listing, news.has_changed) = (listed.version, false, true);
    }

    fn reach(&mut self, version: Version) {
        let mut news = self.0.lock();
        (news.cursor, news.heard) = (version, now());
    }
}
