//! Runs the borrower's command for as long as the Claim has its units, and keeps the Claim alive meanwhile.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::actions::loan::Loan;
use crate::api::Claim;

/// Between SIGTERM and SIGKILL, at most.
const TO_STOP: Duration = Duration::from_secs(10);
const RENEWALS_PER_GRACE: u32 = 4;

const PASSED_ON: [Signal; 6] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

pub struct Interruptions(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Interruptions {
    pub fn listen() -> Result<Self> {
        let listen = |each: Signal| Ok((each, signal(SignalKind::from_raw(each.as_raw()))?));
        PASSED_ON.into_iter().map(listen).collect::<Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        let waits = self.0.iter_mut().map(|(each, stream)| {
            Box::pin(async move {
                stream.recv().await;
                *each
            })
        });
        futures::future::select_all(waits).await.0
    }
}

pub struct Run<'a> {
    pub command: &'a [OsString],
    pub variables: Vec<(String, String)>,
    /// In seconds: how far ahead the Claim's end is kept, and the most that it may last.
    pub grace: u32,
    pub limit: Option<u32>,
}

/// Time since a moment, by whichever clock says more: only the wall clock runs while a laptop sleeps.
#[derive(Clone, Copy)]
struct Stopwatch(Instant, SystemTime, Duration);

impl Stopwatch {
    fn started(ago: Duration) -> Self {
        Self(Instant::now(), SystemTime::now(), ago)
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default()) + self.2
    }
}

impl Run<'_> {
    /// Returns the command's status.
    pub async fn while_held(self, loan: &mut Loan, mut interruptions: Interruptions) -> Result<ExitCode> {
        // In the foreground of a terminal it shares this group, so that it can read from there, and gets Ctrl-C itself.
        let foreground =
            std::fs::File::open("/dev/tty").ok().and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
        let shares_terminal = foreground == Some(rustix::process::getpgrp());
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg0("berth")
            .args(["tether", &std::process::id().to_string(), "--"])
            .args(self.command)
            .envs(self.variables.iter().cloned());
        if !shares_terminal {
            command.process_group(0);
        }
        let mut child = command.spawn().context("cannot start the command")?;
        let send = |child: &Child, signal| {
            let send =
                if shares_terminal { rustix::process::kill_process } else { rustix::process::kill_process_group };
            child.id().and_then(|id| Pid::from_raw(id as i32)).map(|pid| send(pid, signal))
        };
        let mut lost = std::pin::pin!(self.keep_alive(loan));
        let cause = loop {
            tokio::select! {
                status = child.wait() => {
                    let status = status?;
                    return Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8));
                }
                signal = interruptions.next() => {
                    if !shares_terminal || ![Signal::INT, Signal::QUIT].contains(&signal) {
                        send(&child, signal);
                    }
                }
                cause = &mut lost => break cause,
            }
        };
        // Before any of them ends, and its children lose their parent.
        let mut family = Vec::from_iter(child.id().into_iter().flat_map(|id| descendants(id as i32)));
        let send_all = |child: &Child, family: &[Pid], signal| {
            send(child, signal);
            family
                .iter()
                .filter(|_| shares_terminal || signal == Signal::KILL)
                .for_each(|pid| rustix::process::kill_process(*pid, signal).unwrap_or_default());
        };
        send_all(&child, &family, Signal::TERM);
        let all_ended = async {
            while {
                family.retain(|pid| is_alive(*pid));
                !family.is_empty()
            } {
                sleep(Duration::from_millis(50)).await;
            }
            child.wait().await
        };
        if timeout(self.time_to_stop(), all_ended).await.is_err() {
            send_all(&child, &family, Signal::KILL);
            child.wait().await?;
        }
        Err(anyhow!("the command was stopped, since {cause}"))
    }

    fn time_to_stop(&self) -> Duration {
        TO_STOP.min(Duration::from_secs(self.grace.min(self.limit.unwrap_or(u32::MAX)).into()) / RENEWALS_PER_GRACE)
    }

    /// Ends when the command must stop, with the reason. That is before the units can go to anyone else, where this can know it.
    async fn keep_alive(&self, loan: &mut Loan) -> String {
        let (grace, since) =
            (Duration::from_secs(self.grace.into()), loan.latest().and_then(|claim| claim.allocated_at()));
        // The units may have come a while ago. This machine's clock may also be ahead, so that is believed only so far.
        let late = since.and_then(|since| crate::clock::since(since.time()));
        let (held, step) = (Stopwatch::started(late.unwrap_or_default().min(grace / 2)), grace / RENEWALS_PER_GRACE);
        let granted = |claim: &Claim| claim.granted_limit().map(|limit| Duration::from_secs(limit.seconds.into()));
        let mut claim = loan.latest();
        let (mut due, mut failure) = (step, String::new());
        loop {
            let Some(now) = claim.as_ref().filter(|claim| !claim.is_deleted()) else {
                return "its Claim was deleted".into();
            };
            let Some(granted) = granted(now).filter(|_| !now.is_expired()) else {
                return "its Claim has expired".into();
            };
            let is_final = !now.spec.renewed
                || self.limit.is_some_and(|limit| granted.as_secs() >= limit.into())
                || (now.status.observed_generation == Some(now.metadata.generation)
                    && Some(granted.as_secs()) < now.spec.hold_seconds.map(u64::from));
            // The allocation's time is rounded down, and was a moment before this began.
            let left = granted.saturating_sub(held.elapsed() + self.time_to_stop() + Duration::from_secs(1));
            if left.is_zero() {
                return match is_final {
                    true => format!("its time of {} s is up", granted.as_secs()),
                    false => format!("its Claim could not be renewed, and is about to expire{failure}"),
                };
            }
            if held.elapsed() >= due && !is_final {
                due = held.elapsed() + step;
                let seconds = (held.elapsed().as_secs() as u32 + 1)
                    .saturating_add(self.grace)
                    .min(self.limit.unwrap_or(u32::MAX));
                let renewed = timeout(left.min(step), loan.set_hold_seconds(seconds, None)).await;
                failure = renewed.map_or(": the API server does not answer".into(), |answer| {
                    answer.err().map(|error| format!(": {error}")).unwrap_or_default()
                });
            }
            // Each second, to notice a sleep.
            tokio::select! {
                changed = loan.next() => claim = changed,
                () = sleep(left.min(step).min(Duration::from_secs(1))) => {}
            }
        }
    }
}

/// Those that have not ended, each with its parent.
fn living(which: ProcessesToUpdate) -> Vec<(Pid, i32)> {
    let Ok(mut system) = sysinfo::System::new() else { return Vec::new() };
    system.refresh_processes_specifics(which, true, ProcessRefreshKind::nothing().without_tasks());
    let all = system.processes().values().filter(|process| process.status() != ProcessStatus::Zombie);
    all.filter_map(|process| Some((Pid::from_raw(process.pid().as_u32() as i32)?, process.parent()?.as_u32() as i32)))
        .collect()
}

fn is_alive(pid: Pid) -> bool {
    !living(ProcessesToUpdate::Some(&[sysinfo::Pid::from_u32(pid.as_raw_nonzero().get() as u32)])).is_empty()
}

fn descendants(root: i32) -> Vec<Pid> {
    let mut others = living(ProcessesToUpdate::All);
    let (mut found, mut parents) = (Vec::new(), vec![root]);
    while let Some(parent) = parents.pop() {
        for (child, _) in others.extract_if(.., |(_, of)| *of == parent) {
            parents.push(child.as_raw_nonzero().get());
            found.push(child);
        }
    }
    found
}

#[derive(clap::Args)]
pub struct TetherArgs {
    parent: i32,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Becomes the command, which on Linux is then killed if `berth borrow` is. It must run on the main thread.
pub fn tether(TetherArgs { parent, command }: TetherArgs) -> Result<ExitCode> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    anyhow::ensure!(rustix::process::getppid() == Pid::from_raw(parent), "`berth borrow` has ended");
    let error = std::process::Command::new(&command[0]).args(&command[1..]).exec();
    eprintln!("error: cannot run {:?}: {error}", command[0]);
    // As a shell does.
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}
