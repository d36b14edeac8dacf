//! The command line: one file for each command.

mod borrow;
mod certs;
mod completions;
mod demo;
mod devices;
mod explain;
mod logging;
mod looking;
mod manifests;
mod mend_volumes;
mod meter;
mod meter_source;
mod notify;
mod plugin;
mod sandbox;
mod serve;
mod status;
mod supervise;
mod taint;
mod ui;
mod uninstall;
mod usage;
mod what_if;

use std::process::ExitCode;

use crate::terminal::print;
use anyhow::Result;
use clap::{Parser, Subcommand};

/// Hands scarce things to Kubernetes pods, with an exact count and no node agent
#[derive(Parser)]
#[command(name = "berth", bin_name = plugin::program(), version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the webhook, the scheduler extender and the controllers
    Serve(Box<serve::Args>),
    /// Show each pool's use, holders, taints and waiting line
    Status(status::Args),
    /// List a pool's devices with their states, or turn a spreadsheet into the Pool
    Devices(devices::Args),
    /// Say why a pod, Job, Deployment or Claim waits, and what would help
    Explain(explain::Args),
    /// Show what each team, device or day has used, and how long it waited
    Usage(usage::Args),
    /// Replay a pool's history or a trace at other capacities, to size a purchase
    WhatIf(what_if::Args),
    /// Show the pools in a browser, with your own rights
    Ui(ui::Args),
    /// Take units for yourself or for a command, waiting in line if need be
    Borrow(Box<borrow::BorrowArgs>),
    /// Become the borrower of a failed pod's kept devices, or take up a booking
    Take(borrow::TakeArgs),
    /// Keep borrowed units for longer
    Extend(borrow::ExtendArgs),
    /// Give borrowed units back
    Return(borrow::ReturnArgs),
    #[command(hide = true)]
    Tether(borrow::TetherArgs),
    /// Keep new holders off a pool, a node's units or a device, or evict the present ones
    Taint(Box<taint::TaintArgs>),
    /// Remove taints that `berth taint` set
    Untaint(taint::UntaintArgs),
    /// Read a licence server, so that its Pools count the seats used outside the cluster
    Meter(Box<meter::Args>),
    /// Post what borrowers and lab owners should know to a chat
    Notify(notify::Args),
    /// List PersistentVolumes that shut out nodes able to attach their disks, and mend them
    MendVolumes(mend_volumes::Args),
    /// Make a private authority, a server certificate and a client certificate
    Certs(certs::Args),
    /// Print the definitions and configuration that a cluster needs
    Manifests(manifests::Args),
    /// Run a real local control plane with Berth and pretend nodes
    Sandbox(sandbox::Args),
    /// Tell a short story on a sandbox, checking each step
    Demo(demo::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    #[command(name = "__complete", hide = true)]
    Complete(completions::Typed),
    /// Run kube-scheduler for as long as the Berth beside it is ready
    Supervise(supervise::Args),
    #[command(hide = true)]
    CopySelf(supervise::CopyArgs),
    /// Delete Berth's resources and webhooks from a cluster, leaving nothing stuck on a finalizer
    Uninstall(uninstall::Args),
}

/// Runs the `berth` command with this process's arguments.
pub fn main() -> ExitCode {
    if completions::answer_shell() {
        return ExitCode::SUCCESS;
    }
    let arguments = plugin::arguments();
    let command = Cli::try_parse_from(&arguments).map(|cli| cli.command).unwrap_or_else(|error| {
        error.use_stderr().then(|| borrow::fail_eval(&arguments, 1));
        error.exit()
    });
    let runtime = runtime(MOST_THREADS).map_err(anyhow::Error::from);
    match runtime.and_then(|runtime| runtime.block_on(run(command))) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            let status = if error.is::<borrow::NotInTime>() { borrow::NOT_IN_TIME } else { 1 };
            borrow::fail_eval(&arguments, status);
            ExitCode::from(status)
        }
    }
}

/// Each thread keeps the most memory that it ever used, so a large node gets no more of them than a small one.
const MOST_THREADS: usize = 4;

fn runtime(most_threads: usize) -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(most_threads)));
    }
    builder.enable_all().build()
}

async fn run(command: Command) -> Result<ExitCode> {
    let outcome = match command {
        Command::Borrow(args) => return borrow::borrow(*args).await,
        Command::Take(args) => borrow::take(args).await,
        Command::Devices(args) => devices::run(args).await,
        Command::Notify(args) => notify::run(args).await,
        Command::Tether(args) => return borrow::tether(args).await,
        Command::Extend(args) => borrow::extend(args).await,
        Command::Return(args) => borrow::give_back(args).await,
        Command::Serve(args) => serve::run(*args).await,
        Command::Status(args) => status::run(args).await,
        Command::Explain(args) => explain::run(args).await,
        Command::Usage(args) => usage::run(args).await,
        Command::WhatIf(args) => what_if::run(args).await,
        Command::Ui(args) => ui::run(args).await,
        Command::Completions(args) => completions::run(&args),
        Command::Complete(typed) => completions::complete(typed).await,
        Command::Taint(args) => taint::taint(*args).await,
        Command::Untaint(args) => taint::untaint(args).await,
        Command::Meter(args) => meter::run(*args).await,
        Command::MendVolumes(args) => mend_volumes::run(args).await,
        Command::Certs(args) => certs::run(&args),
        Command::Manifests(args) => manifests::run(args),
        Command::Demo(args) => demo::run(args).await,
        Command::Sandbox(args) => sandbox::run(args).await,
        Command::Supervise(args) => supervise::run(args).await,
        Command::CopySelf(args) => supervise::copy_self(&args),
        Command::Uninstall(args) => uninstall::run(args).await,
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Starts listening at once, and resolves on SIGTERM or Ctrl-C.
fn stop_requested() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}
