//! `berth explain`

use anyhow::{Result, bail};

use super::looking::{LookArgs, Output, object_name, print_json, unreadable, view};
use crate::cluster::pod::Pod;
use crate::cluster::rest::PODS;
use crate::pools::store::Store;
use crate::report::explain::Explanation;
use crate::terminal::harmless;

const HOLDER_ROWS: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// NAME, pod/NAME, or NAMESPACE/NAME as `status` prints it
    #[arg(value_parser = pod_name)]
    pod: PodName,
    /// The pod's namespace [default: that of the kubeconfig's context]
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,
    #[command(flatten)]
    look: LookArgs,
}

#[derive(Clone, Debug, PartialEq)]
struct PodName {
    namespace: Option<String>,
    name: String,
}

fn pod_name(text: &str) -> Result<PodName, String> {
    let (namespace, name) = match text.split_once('/') {
        None => (None, text),
        Some(("pod" | "pods" | "po", name)) => (None, name),
        Some((namespace, name)) => (Some(object_name(namespace)?), name),
    };
    Ok(PodName { namespace, name: object_name(name)? })
}

pub async fn run(Args { pod: PodName { namespace, name }, namespace: flag, look }: Args) -> Result<()> {
    if let Some((named, flag)) = namespace.as_ref().zip(flag.as_ref()).filter(|(named, flag)| named != flag) {
        bail!("{named}/{name} is not a pod in namespace {flag}; write NAME or pod/NAME, or leave out --namespace");
    }
    let rest = look.cluster.connect().await?.patient();
    let namespace = namespace.or(flag).unwrap_or_else(|| rest.default_namespace().into());
    // The store leaves out pods that have finished or ask for nothing, and the scheduler's words.
    let (store, pod) =
        tokio::try_join!(Store::load(&rest), rest.get::<Pod>(PODS.one(&namespace, &name))).map_err(unreadable)?;
    let Some(pod) = pod else {
        let elsewhere = store.read(|state| {
            state.pods.askers().filter(|pod| pod.object.name == name).map(|pod| pod.object.namespace.clone()).min()
        });
        let fix = match elsewhere {
            Some(other) => format!("try -n {other}"),
            None if store.read(|state| state.namespaces.contains_key(namespace.as_str())) => {
                "choose another namespace with -n".into()
            }
            None => "there is no such namespace, and explain takes only a pod: NAME or NAMESPACE/NAME".into(),
        };
        bail!("there is no pod {name} in namespace {}; {fix}", harmless(&namespace));
    };
    let view = view(HOLDER_ROWS);
    let explanation = store.update(|state| {
        // The pod may have changed between the two reads.
        state.apply_pod(&pod);
        state.plan(tokio::time::Instant::now());
        Explanation::of(state, &pod, view.now)
    });
    match look.output {
        Output::Json => print_json(&explanation),
        Output::Text => super::print(&view.screen.paint(&view.explanation(&explanation))),
    }
}
