//! `berth serve`: starts each part, then waits for a signal or a dead task.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::timeout;
use tracing::{info, warn};

use super::logging::LogArgs;
use crate::allocator::Allocator;
use crate::cluster::connect::ClusterArgs;
use crate::cluster::lease::Elector;
use crate::dispatch::State;
use crate::model::verdict::Ignored;
use crate::runtime::Context;
use crate::server::listener::Listener;
use crate::server::probes;

const DRAIN_DEADLINE: Duration = Duration::from_secs(20);
const MOST_WEBHOOK_THREADS: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Where Berth keeps its Lease
    #[arg(long, default_value = "berth-system")]
    namespace: String,
    #[command(flatten)]
    routing: crate::admission::route::Routing,
    #[command(flatten)]
    certificates: crate::install::certs::Args,
    #[command(flatten)]
    shutdown: crate::server::shutdown::ShutdownDelay,
    /// HTTPS, for the API server
    #[arg(long, default_value = "0.0.0.0:8443", value_name = "ADDRESS")]
    webhook_addr: SocketAddr,
    /// HTTPS with a client certificate, for kube-scheduler
    #[arg(long, default_value = "127.0.0.1:8444", value_name = "ADDRESS")]
    extender_addr: SocketAddr,
    /// HTTP: /healthz, /readyz and /metrics
    #[arg(long, default_value = "0.0.0.0:8080", value_name = "ADDRESS")]
    probe_addr: SocketAddr,
    /// In a burst, or when over 100 nodes pass: how many the scheduler scores for a pod with no preferences; 0 means all
    #[arg(long, default_value_t = 1, value_name = "N")]
    shortlist: usize,
    /// New pods are gated once this many wait for their pool, or a quarter of that for full pools. 0 gates none
    #[arg(long, default_value_t = crate::dispatch::FRONT_LENGTH, value_name = "N")]
    line_front: usize,
    /// Run the Jobs that reset the devices of a Pool with `reset`
    #[arg(long, overrides_with = "reset_jobs")]
    reset_jobs: bool,
    /// Leave the check of cpu, memory and other node resources to kube-scheduler
    #[arg(long)]
    no_fit: bool,
    #[command(flatten)]
    ignored: Ignored,
    #[command(flatten)]
    rancher: crate::rancher::Args,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    volumes: crate::volumes::Args,
    #[command(flatten)]
    eviction: crate::eviction::Args,
    #[command(flatten)]
    history: crate::history::Args,
}

pub async fn run(args: Args) -> Result<()> {
    args.log.init();
    let stop = super::stop_requested()?;
    let (context, mut died) = Context::new(args.cluster.connect().await?);
    let certificates = crate::install::certs::start(&context, args.certificates, &args.namespace).await?;
    // All the other threads may be waiting for a plan. These end with the process.
    let webhook_threads = Box::leak(Box::new(super::runtime(MOST_WEBHOOK_THREADS)?));
    let webhook = webhook_threads.spawn(Listener::bind("webhook", args.webhook_addr)).await??;
    let extender = match args.routing.no_extender {
        true => None,
        false => Some(Listener::bind("extender", args.extender_addr).await?),
    };
    let probe = Listener::bind("probe", args.probe_addr).await?;

    let elector = Arc::new(Elector {
        client: context.client.clone(),
        namespace: args.namespace,
        identity: format!("{}_{}", rustix::system::uname().nodename().to_string_lossy(), probe.port()?),
        leadership: context.leadership.clone(),
    });
    let mut state = State::new((!args.no_fit).then_some(args.ignored));
    state.dispatch.front_length = args.line_front;
    state.edit().lacks_extender = args.routing.no_extender;
    state.edit().history_labels = args.history.labels()?;
    let allocator = Allocator::start(&context, state);
    let (candidate, ballot, draining) = (allocator.clone(), elector.clone(), context.tasks.draining.clone());
    context.tasks.spawn("lease", async move {
        draining.run_until_cancelled(candidate.campaign(&ballot)).await;
        std::future::pending().await
    });

    let webhook_routes = crate::admission::pods::routes(&allocator, args.routing);

    let evictor = crate::eviction::start(&context, &args.eviction, &allocator.store);
    allocator.start_loans(evictor.clone());
    allocator.start_preemption(evictor);

    crate::resets::start(&allocator, args.reset_jobs);
    crate::history::start(&context, &allocator.store, &args.history);
    crate::report::summary::publish::start(&context, &allocator.store);
    crate::rancher::start(&context, args.rancher, &certificates, &allocator.store).await?;

    let webhook_routes = webhook_routes.merge(crate::volumes::start(&context, args.volumes)?);
    let on_its_threads = webhook_threads.enter();
    webhook.serve(&context.tasks, Some(certificates.open), args.shutdown.shed_connections(webhook_routes));
    drop(on_its_threads);
    if let Some(extender) = extender {
        let routes = crate::extender::routes(&allocator, args.shortlist);
        extender.serve(&context.tasks, Some(certificates.mutual), args.shutdown.shed_connections(routes));
    }
    probe.serve(&context.tasks, None, probes::routes(&context));

    tokio::select! {
        () = stop => args.shutdown.wait().await,
        Some(task) = died.recv() => bail!("the background task {task:?} stopped, so Berth exits to be restarted"),
    }
    drain(&context, &elector).await;
    Ok(())
}

async fn drain(context: &Context, elector: &Elector) {
    info!("draining");
    context.tasks.draining.cancel();
    context.tasks.in_flight.close();
    let (finished, resigned) = tokio::join!(
        timeout(DRAIN_DEADLINE, context.tasks.in_flight.wait()),
        timeout(Duration::from_secs(3), elector.resign())
    );
    if finished.is_err() {
        warn!("some requests were still running after {DRAIN_DEADLINE:?}");
    }
    if !matches!(resigned, Ok(Ok(()))) {
        warn!("could not give up the Lease; another replica takes over when it expires");
    }
    info!("stopped");
}
