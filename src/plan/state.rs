//! The facts and the line, kept in step.

use std::ops::{Deref, DerefMut};

use tokio::time::Instant;

use super::line::{Line, Signal, Urgency};
use super::pass;
use crate::facts::{Change, Facts};
use crate::model::verdict::Ignored;

/// It reads as its [`Facts`]. Those change only through [`Self::edit`], so the line never misses a change.
pub struct State {
    pub(super) facts: Facts,
    pub line: Line,
    changes: Vec<Change>,
}

impl Deref for State {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.facts
    }
}

impl State {
    /// `fit` is `None` to leave resource fit to kube-scheduler.
    pub fn new(fit: Option<Ignored>) -> Self {
        Self { facts: Facts::new(fit), line: Line::default(), changes: Vec::new() }
    }

    pub fn edit(&mut self) -> Editor<'_> {
        Editor(self)
    }

    /// What has happened to the facts and to the line since the last call.
    pub fn take_news(&mut self) -> (Vec<Change>, Vec<Signal>) {
        (std::mem::take(&mut self.changes), self.line.take_signals())
    }

    pub fn plan(&mut self, now: Instant) {
        // With no Hold in sight, every unit would seem free.
        if self.facts.partial.is_some() {
            return;
        }
        self.line.run_clocks(&self.facts, now);
        let plan = pass::plan(self);
        self.line.adopt(plan, now);
    }

    /// Plans if something has changed that is at least this urgent, or a deadline has passed.
    pub fn plan_if(&mut self, urgency: Urgency, now: Instant) {
        if self.line.is_outdated(urgency, now) {
            self.plan(now);
        }
    }

    /// A try at taking units is over. Unless it succeeded, the asker has its place again.
    pub fn end_bind(&mut self, uid: &str, outcome: super::line::Outcome, now: Instant) {
        self.line.end_bind(&self.facts, uid, outcome, now);
    }
}

/// The facts, open to change. The line catches up when this is dropped.
pub struct Editor<'a>(&'a mut State);

impl Deref for Editor<'_> {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0.facts
    }
}

impl DerefMut for Editor<'_> {
    fn deref_mut(&mut self) -> &mut Facts {
        &mut self.0.facts
    }
}

impl Drop for Editor<'_> {
    fn drop(&mut self) {
        let State { facts, line, changes } = &mut *self.0;
        if facts.synced {
            facts.recount_changed(Instant::now());
        }
        for change in facts.take_changes() {
            line.follow(&change, facts);
            changes.push(change);
        }
    }
}
