//! `berth explain` as text.

use super::tables::title;
use super::{View, spaced};
use crate::api::hold::HolderKind;
use crate::report::explain::{Asked, Explanation, Stage};
use crate::report::holders::Holder;
use crate::report::obstacles::Reason;
use crate::report::status::PoolReport;
use crate::report::words::{counted, devices, due, ordinal, some_of, span};
use crate::terminal::{Style, Text};

const LABEL_WIDTH: usize = 9;
/// On a narrower screen a label has a line of its own.
const LABELS_BESIDE: usize = 70;
/// The scheduler's message can list a reason for every node.
const LONGEST_QUOTE: usize = 400;

impl View {
    pub fn explanation(self, about: &Explanation) -> Vec<Text> {
        let beside = self.screen.width >= LABELS_BESIDE;
        let view = self.narrowed(if beside { LABEL_WIDTH } else { 2 });
        let sections = [
            ("Why", view.why(about)),
            ("Line", view.places(about)),
            ("Holders", view.rivals(about)),
            ("Holds", view.held(about)),
            ("To help", view.advice(about)),
        ];
        let sections = sections.into_iter().filter(|(_, lines)| !lines.is_empty()).map(|(label, lines)| {
            let label = Style::Strong.of(label);
            if beside {
                label.padded(LABEL_WIDTH).before(lines)
            } else {
                [vec![label], Text::spaces(2).before(lines)].concat()
            }
        });
        spaced(std::iter::once(self.prose(self.headline(about))).chain(sections))
    }

    fn headline(self, about: &Explanation) -> Text {
        let ask = |Asked { pool, claim, count, .. }: &Asked| match claim.as_str() {
            "" => format!("{} of {pool}", counted(*count, "unit")),
            _ => format!("claim {claim}"),
        };
        let (asks, waited) = (some_of(about.asks.iter().map(ask)), span(about.created, self.now));
        let rest = match about.state {
            Stage::AsksNothing => Text::from("asks for nothing of Berth's."),
            Stage::OutOfLine => Text::from(format!("wants {asks}, but is ")) + Style::Warning.of("not in line") + ".",
            Stage::InLine => Style::Warning.of(format!("has waited {waited}")) + format!(" for {asks}."),
            Stage::ItsTurn => {
                Text::from(format!("has waited {waited} for {asks}, and ")) + Style::Good.of("it is its turn") + "."
            }
            Stage::Bound => Style::Good.of("is not waiting") + format!(": it is on node {}.", about.node),
            Stage::Terminating => Text::from("is terminating. It keeps what it holds until it is gone."),
            Stage::Finished => Text::from("has finished."),
        };
        Style::Strong.of(about.pod.to_string()) + " " + rest
    }

    fn why(self, about: &Explanation) -> Vec<Text> {
        let mut lines = Vec::new();
        for obstacle in &about.obstacles {
            let mut sentence = obstacle.message.clone();
            if let Some(first) = sentence.get_mut(..1) {
                first.make_ascii_uppercase();
            }
            if let Some(pool) = about.pool(&obstacle.pool).filter(|_| obstacle.reason == Reason::PoolFull) {
                let own = about.entry(pool).map_or(0, |own| own.set_aside);
                for (units, whom) in [(own, "it"), (pool.set_aside() - own, "others in line")] {
                    if units > 0 {
                        sentence += &format!("; {} kept for {whom}", counted(units, "free unit"));
                    }
                }
            }
            lines.extend(self.prose(sentence + "."));
        }
        let not_ours =
            about.obstacles.iter().any(|each| matches!(each.reason, Reason::NoNode | Reason::SchedulerError));
        if (not_ours || about.state == Stage::AsksNothing) && !about.scheduler_message.is_empty() {
            let quote = Style::Faint.of(format!("The scheduler says: {}", about.scheduler_message));
            lines.extend(self.prose(quote.shortened(LONGEST_QUOTE, " ... ")));
        }
        lines
    }

    fn places(self, about: &Explanation) -> Vec<Text> {
        let place = |pool: &PoolReport| {
            let place = Style::Strong.of(format!("{} of {}", ordinal(about.entry(pool)?.place?), pool.line_length));
            let ahead = about.ahead(pool).into_iter().map(|other| {
                let name = title(other.kind, &other.namespace, &other.name);
                match other.priority {
                    _ if other.preempting => format!("{name} (preempting)"),
                    priority if priority != about.priority => format!("{name} (priority {priority})"),
                    _ => name,
                }
            });
            let behind =
                Some(some_of(ahead)).filter(|names| !names.is_empty()).map(|names| format!(", behind {names}"));
            Some(self.prose(place + format!(" for {}{}.", pool.name, behind.unwrap_or_default())))
        };
        about.pools.iter().filter_map(place).flatten().collect()
    }

    /// For each pool that holds it up, the holders whose going would matter.
    fn rivals(self, about: &Explanation) -> Vec<Text> {
        let namespace = &about.pod.namespace;
        spaced(about.pools.iter().filter_map(|pool| {
            let obstacles = || about.obstacles.iter().filter(|obstacle| obstacle.pool == pool.name);
            let matters = |holder: &&Holder| {
                obstacles().any(|obstacle| match obstacle.reason {
                    Reason::PoolFull | Reason::ClaimPending => true,
                    Reason::NamespaceLimit => holder.serves(namespace),
                    Reason::ClaimInUse | Reason::ClaimElsewhere => {
                        holder.kind == HolderKind::Claim
                            && holder.namespace == *namespace
                            && holder.name == obstacle.claim
                    }
                    _ => false,
                })
            };
            let holders: Vec<Holder> = pool.holders.iter().filter(matters).cloned().collect();
            let tainted = obstacles().any(|obstacle| obstacle.reason == Reason::Tainted);
            let lists = [self.holders(pool, &holders), if tainted { self.taints(pool) } else { Vec::new() }].concat();
            (!lists.is_empty()).then(|| [self.heading(pool), lists].concat())
        }))
    }

    fn held(self, about: &Explanation) -> Vec<Text> {
        let is_it = |namespace: &str, name: &str| about.pod.namespace == namespace && about.pod.name == name;
        let mut lines = Vec::new();
        for pool in &about.pools {
            for holder in &pool.holders {
                let Some(user) = holder.pods.iter().find(|pod| is_it(&pod.namespace, &pod.name)) else { continue };
                let through = match holder.kind {
                    HolderKind::Pod => String::new(),
                    kind => format!(", through {}", title(kind, "", &holder.name)),
                };
                let noun = if holder.devices.len() == 1 { "Device" } else { "Devices" };
                let line = Text::from(format!("{noun} {} of {}{through}.", devices(&holder.devices), pool.name));
                let stuck =
                    user.state.is_stuck().then(|| Style::Alarm.of(format!(" STUCK: {} does not answer.", user.node)));
                lines.extend(self.prose(line + stuck.unwrap_or_default()));
            }
            for eviction in pool.evictions.iter().filter(|each| is_it(&each.namespace, &each.name)) {
                let (when, device, taint) = (due(eviction.at, self.now), &eviction.device, &eviction.taint);
                let text =
                    Style::Alarm.of(format!("Eviction {when}")) + format!(": device {device} has the taint {taint}.");
                lines.extend(self.prose(text));
            }
        }
        lines
    }

    fn advice(self, about: &Explanation) -> Vec<Text> {
        let items = about.advice.iter().map(|advice| {
            let mut lines = self.narrowed(2).prose(&advice.text);
            // Never broken, so that it can be pasted.
            lines.extend(advice.command.iter().map(|command| Style::Accent.of(command)));
            Style::Faint.of(self.screen.glyph("• ", "- ")).before(lines)
        });
        items.flatten().collect()
    }
}
