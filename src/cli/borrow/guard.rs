//! The processes between `berth borrow` and its command, which see to it that nothing outlives the loan.
//!
//! The guard is the command's parent, in a process group of its own. On Linux it also adopts every orphan, so a
//! process stays its descendant however it detaches. It stops them all when the command ends, when it is told
//! to, and when `berth borrow` is gone.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, kill_process_group};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use super::command::Interruptions;

/// Tells the guard to stop everything.
pub const STOP: Signal = Signal::ALARM;
const POLL: Duration = Duration::from_millis(100);
/// For what SIGKILL does not end: another user's process, or one that hangs in a driver.
const TO_DIE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct TetherArgs {
    parent: i32,
    /// Be the guard, and allow this long between SIGTERM and SIGKILL
    #[arg(long)]
    guard_millis: Option<u64>,
    /// The process group for the command, if not one of its own
    #[arg(long)]
    group: Option<i32>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// This program again, as `berth tether`, at the head of a new process group.
pub fn tethered(flags: impl IntoIterator<Item = String>, command: &[OsString]) -> Result<Command> {
    // That one works even if an upgrade has replaced the file during a long wait.
    let own = Some(PathBuf::from("/proc/self/exe")).filter(|path| path.exists());
    let mut tether = Command::new(own.map_or_else(std::env::current_exe, Ok)?);
    tether.arg0("tether").args(["tether", &std::process::id().to_string()]).args(flags).arg("--").args(command);
    tether.process_group(0);
    Ok(tether)
}

pub fn adopt_orphans() -> Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;
    Ok(())
}

/// It must run on the main thread.
pub async fn tether(TetherArgs { parent, guard_millis, group, command }: TetherArgs) -> Result<ExitCode> {
    let parent = Pid::from_raw(parent.max(0));
    if let Some(millis) = guard_millis {
        return guard(parent, group, &command, Duration::from_millis(millis)).await;
    }
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid() == parent, "`berth borrow` has ended");
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    eprintln!("error: cannot run {:?}: {error}", command[0]);
    // As a shell does.
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}

async fn guard(parent: Option<Pid>, group: Option<i32>, command: &[OsString], to_stop: Duration) -> Result<ExitCode> {
    let mut interruptions = Interruptions::listen()?;
    let (mut stop, mut deaths) = (signal(SignalKind::from_raw(STOP.as_raw()))?, signal(SignalKind::child())?);
    adopt_orphans()?;
    ensure!(getppid() == parent, "`berth borrow` has ended");
    let child = tethered([], command)?.process_group(group.unwrap_or(0)).spawn();
    let child = Pid::from_child(&child.context("cannot start the command")?);
    let pass_on = if group.is_some() { kill_process } else { kill_process_group };
    let mut code = None;
    while code.is_none() && getppid() == parent {
        tokio::select! {
            _ = deaths.recv() => code = reap(child),
            signal = interruptions.next() => pass_on(child, signal).unwrap_or_default(),
            _ = stop.recv() => break,
            () = sleep(POLL) => {}
        }
    }
    stop_descendants(to_stop).await;
    if cfg!(not(target_os = "linux")) && group.is_none() {
        // Its orphans are not descendants here.
        kill_process_group(child, Signal::KILL).unwrap_or_default();
    }
    Ok(ExitCode::from(reap(child).or(code).unwrap_or(1) as u8))
}

/// Collects every child that has ended. If the command is one, returns its status as a shell would.
fn reap(command: Pid) -> Option<i32> {
    let ended = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok().flatten());
    let (_, status) = Vec::from_iter(ended).into_iter().find(|(pid, _)| *pid == command)?;
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
}

/// SIGTERM, and SIGKILL for those that are left after `to_stop`.
pub async fn stop_descendants(to_stop: Duration) {
    let (began, mut family) = (Instant::now(), descendants(&[]));
    let send = |family: &[Pid], signal| family.iter().for_each(|pid| kill_process(*pid, signal).unwrap_or_default());
    send(&family, Signal::TERM);
    send(&family, Signal::CONT);
    while !family.is_empty() {
        if began.elapsed() >= to_stop + TO_DIE {
            let left = Vec::from_iter(family.iter().map(|pid| pid.as_raw_nonzero().to_string()));
            return super::note(format!("warning: cannot stop the processes {}; end them yourself", left.join(", ")));
        } else if began.elapsed() >= to_stop {
            send(&family, Signal::KILL);
        }
        sleep(POLL).await;
        family = descendants(&family);
    }
}

/// The living ones. Those that are `known` count even if they have lost their parent.
fn descendants(known: &[Pid]) -> Vec<Pid> {
    let Ok(mut system) = sysinfo::System::new() else { return Vec::new() };
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let pid = |pid: sysinfo::Pid| Pid::from_raw(pid.as_u32() as i32);
    let living = system.processes().values().filter(|process| process.status() != ProcessStatus::Zombie);
    let mut others = Vec::from_iter(living.filter_map(|it| Some((pid(it.pid())?, it.parent().and_then(pid)))));
    let (mut found, mut parents) = (Vec::new(), vec![getpid()]);
    while let Some(parent) = parents.pop() {
        for (child, _) in others.extract_if(.., |(child, of)| *of == Some(parent) || known.contains(child)) {
            parents.push(child);
            found.push(child);
        }
    }
    found
}
