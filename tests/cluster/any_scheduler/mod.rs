//! Units that are assigned before scheduling, with stock schedulers that have never heard of Berth.

mod admission;
mod crowd;
mod dra;
mod features;
mod other_tools;

use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::support::*;

/// The name of the second stock scheduler.
const OTHER: &str = "volcano";

struct Site {
    sandbox: Arc<Sandbox>,
    _schedulers: [Process; 2],
}

impl Site {
    async fn start(adjust: impl FnOnce(&mut Options)) -> Self {
        let sandbox = Lab::start(|options| {
            (options.scheduler, options.guard_holds) = (false, true);
            adjust(options);
        })
        .await;
        let start = |name| sandbox.plane().start_scheduler(&sandbox.plane().stock_scheduler(name)).unwrap();
        Self { _schedulers: ["default-scheduler", OTHER].map(start), sandbox }
    }

    /// With one node, `n`.
    async fn lab(&self) -> Lab {
        let lab = Lab::on(self.sandbox.clone()).await;
        lab.node("n", json!({})).await;
        lab
    }
}

async fn shared() -> Lab {
    static SITE: OnceCell<Site> = OnceCell::const_new();
    SITE.get_or_init(|| Site::start(|_| {})).await.lab().await
}

fn early(spec: Value) -> Value {
    merged(json!({"assign": "BeforeScheduling"}), spec)
}

fn without_extender(options: &mut Options) {
    options.serve_flags.push("--no-extender".into());
    // The witness writes a Hold.
    options.guard_holds = false;
}

async fn until_assigned(lab: &Lab, pod: &Value) -> Value {
    lab.until(pod, "its units", |pod| pod["spec"]["schedulingGates"].is_null()).await
}
