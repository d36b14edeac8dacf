//! `berth explain`

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::looking::{LookArgs, Output, object_name, print_json, unreadable, view};
use crate::api::path::{Kind, PODS};
use crate::cluster::client::ApiClient;
use crate::model::pod::Pod;
use crate::report::explain::Explanation;
use crate::report::group::Group;
use crate::report::rollout::Rollout;
use crate::report::view::View;
use crate::report::workload::{GroupKind, OwnedPod, Workload};
use crate::runtime::Store;
use crate::terminal::{Text, harmless};

const HOLDER_ROWS: usize = 6;
const JOBS: Kind = Kind::new("batch/v1", "Job", "jobs");
const DEPLOYMENTS: Kind = Kind::new("apps/v1", "Deployment", "deployments");
const FORMS: &str = "write NAME or pod/NAME for a pod, or else job/NAME, deployment/NAME or claim/NAME";

#[derive(clap::Args)]
pub struct Args {
    /// A pod as NAME, pod/NAME or NAMESPACE/NAME; or job/NAME, deployment/NAME or claim/NAME
    #[arg(value_parser = target, value_name = "NAME")]
    pod: Target,
    /// Its namespace [default: that of the kubeconfig's context]
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,
    #[command(flatten)]
    look: LookArgs,
}

#[derive(Clone, Debug, PartialEq)]
struct Target {
    /// What stands before the slash: a pod's namespace, or a kind.
    prefix: Option<String>,
    name: String,
}

fn target(text: &str) -> Result<Target, String> {
    let (prefix, name) = match text.split_once('/') {
        None => (None, text),
        Some(("pod" | "pods" | "po", name)) => (None, name),
        Some((prefix, name)) => (Some(object_name(prefix)?), name),
    };
    Ok(Target { prefix, name: object_name(name)? })
}

/// Also takes what `kubectl get -o name` prints.
fn group_kind(prefix: &str) -> Option<GroupKind> {
    match prefix.split_once('.').unwrap_or((prefix, "")) {
        ("job" | "jobs", "" | "batch") => Some(GroupKind::Job),
        ("deploy" | "deployment" | "deployments", "" | "apps") => Some(GroupKind::Deployment),
        ("claim" | "claims", "" | "berth.dev") => Some(GroupKind::Claim),
        _ => None,
    }
}

pub async fn run(Args { pod: Target { prefix, name }, namespace: flag, look }: Args) -> Result<()> {
    let kind = prefix.as_deref().and_then(group_kind);
    let clash = prefix.as_ref().zip(flag.as_ref()).filter(|(prefix, flag)| prefix != flag);
    if let Some((prefix, flag)) = clash.filter(|_| kind.is_none()) {
        bail!("{prefix}/{name} is not a pod in namespace {flag}; {FORMS}, or leave out --namespace");
    }
    let client = look.cluster.connect().await?.patient();
    let usual = flag.clone().unwrap_or_else(|| client.default_namespace().into());
    let of_pod = prefix.as_ref().unwrap_or(&usual);
    // The store leaves out pods that have finished or ask for nothing, and the scheduler's words.
    // A namespace may be called `jobs`, so a pod of that name comes first.
    let pod = async { if clash.is_none() { client.get::<Pod>(PODS.one(of_pod, &name)).await } else { Ok(None) } };
    let (store, pod) = tokio::try_join!(Store::load(&client), pod).map_err(unreadable)?;
    let view = view(HOLDER_ROWS);
    let inquiry = |namespace| Inquiry { client: &client, store: &store, namespace, now: view.now };
    match (pod, kind) {
        (Some(pod), _) => {
            let inquiry = inquiry(of_pod);
            let may_roll = pod.spec.node_name.is_empty() && !pod.metadata.owner_references.is_empty();
            let neighbours = if may_roll { inquiry.pods().await? } else { Vec::new() };
            show(look.output, view, &inquiry.pod(&pod, &neighbours).await?, View::explanation)
        }
        (None, Some(kind)) => show(look.output, view, &inquiry(&usual).group(kind, &name).await?, View::group),
        (None, None) => Err(inquiry(of_pod).no_pod(&name)),
    }
}

fn show<T: Serialize>(output: Output, view: View, report: &T, lay_out: fn(View, &T) -> Vec<Text>) -> Result<()> {
    match output {
        Output::Json => print_json(report),
        Output::Text => super::print(&view.screen.paint(&lay_out(view, report))),
    }
}

/// The reads that an explanation needs beside the store.
struct Inquiry<'a> {
    client: &'a ApiClient,
    store: &'a Store,
    namespace: &'a str,
    now: Timestamp,
}

enum Read {
    Found(Workload),
    Missing,
    /// Its pods say enough for most answers.
    Forbidden,
}

impl Read {
    fn found(&self) -> Option<&Workload> {
        if let Self::Found(workload) = self { Some(workload) } else { None }
    }
}

impl Inquiry<'_> {
    async fn pods(&self) -> Result<Vec<OwnedPod>> {
        let unfinished =
            PODS.all(self.namespace).query("fieldSelector", "status.phase!=Succeeded,status.phase!=Failed");
        self.client.list(unfinished).await.map_err(unreadable)
    }

    async fn workload(&self, kind: Kind, name: &str) -> Result<Read> {
        match self.client.get(kind.one(self.namespace, name)).await {
            Ok(found) => Ok(found.map_or(Read::Missing, Read::Found)),
            Err(error) if error.code() == Some(403) => Ok(Read::Forbidden),
            Err(error) => Err(unreadable(error)),
        }
    }

    async fn pod(&self, pod: &Pod, neighbours: &[OwnedPod]) -> Result<Explanation> {
        let own = neighbours.iter().find(|each| each.metadata.uid == pod.metadata.uid);
        let rollout = match own.zip(own.and_then(OwnedPod::workload)) {
            Some((own, (GroupKind::Deployment, name))) => match self.workload(DEPLOYMENTS, name).await? {
                Read::Missing => None,
                read => Rollout::of(own, neighbours, read.found()),
            },
            _ => None,
        };
        Ok(self.store.update(|state| {
            // The pod may have changed between the reads.
            state.edit().apply_pod(pod);
            state.plan(tokio::time::Instant::now());
            Explanation::of(state, pod, rollout.as_ref(), self.now)
        }))
    }

    async fn group(&self, kind: GroupKind, name: &str) -> Result<Group> {
        let (namespace, neighbours) = (self.namespace, self.pods().await?);
        let missing = |what: &str| {
            anyhow!("there is no {what} {name} in namespace {}; choose another namespace with -n", harmless(namespace))
        };
        let mut group = if kind == GroupKind::Claim {
            let (namespace, name) = (namespace.into(), name.into());
            self.store.update(|state| {
                if let Some(claim) = state.undecodable.claim(&namespace, &name) {
                    bail!("{claim}");
                }
                let claim = state.claims.get(&namespace, &name).cloned().ok_or_else(|| missing(kind.noun()))?;
                Ok(Group::of_claim(state, &claim, &neighbours, self.now))
            })?
        } else {
            let read = self.workload(if kind == GroupKind::Job { JOBS } else { DEPLOYMENTS }, name).await?;
            let group =
                self.store.read(|state| Group::of_workload(state, (kind, namespace, name), &neighbours, read.found()));
            match read {
                Read::Missing => return Err(missing(kind.noun())),
                Read::Forbidden if group.pods.is_empty() => {
                    return Err(missing(&format!("unfinished pod of {}", kind.noun())));
                }
                _ => group,
            }
        };
        if let Some(first) = group.first_waiting_pod().filter(|_| group.first_waiting.is_none())
            && let Some(pod) = self.client.get(PODS.one(namespace, first)).await.map_err(unreadable)?
        {
            group.first_waiting = Some(self.pod(&pod, &neighbours).await?);
        }
        Ok(group)
    }

    fn no_pod(&self, name: &str) -> anyhow::Error {
        let fix = self.store.read(|state| {
            let elsewhere =
                state.pods.askers().filter(|pod| pod.object.name == name).map(|pod| &pod.object.namespace).min();
            match elsewhere {
                Some(other) => format!("try -n {other}"),
                None if state.claims.get(&self.namespace.into(), &name.into()).is_some() => format!("try claim/{name}"),
                None if state.namespaces.contains_key(self.namespace) => "choose another namespace with -n".into(),
                None => format!("there is no such namespace; {FORMS}"),
            }
        });
        anyhow!("there is no pod {name} in namespace {}; {fix}", harmless(self.namespace))
    }
}
