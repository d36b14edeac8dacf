//! Seats that are also used outside the cluster, with the real meter and a stand-in licence server.

mod meter;
mod server;
mod sharing;
mod users;

use self::server::LicenceServer;
use crate::support::*;

impl Lab {
    /// A pool of the stand-in's feature. `outside` is merged into that part of its spec.
    async fn licensed(&self, pool: &str, capacity: u32, outside: Value) -> Value {
        let outside = merged(json!({"server": self.id, "feature": "solver"}), outside);
        self.pool(pool, json!({"capacity": capacity, "outside": outside})).await
    }

    fn meter_flags(&self, server: &LicenceServer) -> Vec<String> {
        strings(&["meter", "--format=flexlm", "--server", &self.id, "--url", &server.url])
    }

    async fn meter_once(&self, server: &LicenceServer) -> Result<String, String> {
        let flags = self.meter_flags(server);
        self.berth(&flags.iter().map(String::as_str).chain(["--once"]).collect::<Vec<_>>()).await
    }

    /// With the shipped role and no other.
    async fn start_meter(&self, server: &LicenceServer, more: &[&str]) -> Process {
        let account =
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": self.id, "name": "meter"}});
        let account = self.create(account).await;
        let subject = format!("--serviceaccount={}:meter", self.id);
        self.kubectl(&["create", "clusterrolebinding", &self.unique("meter"), "--clusterrole=berth-meter", &subject])
            .await
            .unwrap();
        let (plane, token) =
            (self.sandbox.plane(), self.api.post(&account, "token", &json!({"spec": {}})).await.unwrap());
        let kubeconfig =
            plane.write_kubeconfig(&self.unique("meter"), plane.api_port, text(&token["status"]["token"])).unwrap();
        let flags =
            [self.meter_flags(server), vec![format!("--kubeconfig={}", kubeconfig.display())], strings(more)].concat();
        Process::start(BERTH.as_ref(), flags, &[], plane.unused_file("meter", "log")).unwrap()
    }

    async fn until_outside(&self, pool: &Value, used: u32) -> Value {
        self.until(pool, &format!("{used} seats to be outside"), |pool| pool["status"]["outside"]["used"] == used).await
    }
}

fn reading(pool: &Value, spec: Value) -> Value {
    json!({"apiVersion": "berth.dev/v1", "kind": "Reading", "metadata": {"name": name(pool)}, "spec": spec})
}
