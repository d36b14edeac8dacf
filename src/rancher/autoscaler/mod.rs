//! The `externalgrpc` CloudProvider service, through which cluster-autoscaler scales machine pools.

mod describe;
mod grpc;
mod messages;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request as HttpRequest, State};
use axum::response::Response;
use jiff::{SignedDuration, Timestamp};
use prometheus::CounterVec;
use prost::Message;
use tokio_util::task::TaskTracker;
use tracing::warn;

use self::grpc::{Code, Status, decode};
use self::messages::*;
use super::error::Error;
use super::inventory::{Inventory, NodeId};
use super::machine::NODE_ANNOTATION;
use super::provider::Provider;
use super::resize::Request;
use crate::server::Context;
use crate::server::body::BodyLimits;

const SERVICE: &str = "/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider/";
/// A node with this label counts as starting until it advertises its GPUs.
const GPU_LABEL: &str = "berth.dev/gpu-type";
/// The autoscaler refreshes before each loop. This only bounds what a replica that missed that call may say.
const FRESH_ENOUGH: Duration = Duration::from_secs(15);

struct Service {
    provider: Provider,
    provision_timeout: SignedDuration,
    limits: BodyLimits,
    in_flight: TaskTracker,
    calls: CounterVec,
}

pub fn routes(context: &Context, provider: Provider, provision_timeout: SignedDuration) -> Router {
    let service = Service {
        provider,
        provision_timeout,
        limits: BodyLimits::new(16 << 20, 64 << 20),
        in_flight: context.tasks.in_flight.clone(),
        calls: context.metrics.counter("berth_autoscaler_calls_total", "Calls from cluster-autoscaler.", &["code"]),
    };
    Router::new().fallback(axum::routing::post(handle)).with_state(Arc::new(service))
}

async fn handle(State(service): State<Arc<Service>>, request: HttpRequest) -> Response {
    let (head, body) = request.into_parts();
    let method = head.uri.path().strip_prefix(SERVICE).unwrap_or_default();
    let outcome = async { service.call(method, &service.limits.read(body).await?.bytes).await }.await;
    let code = outcome.as_ref().map_or_else(|status| format!("{:?}", status.code), |_| "OK".into());
    service.calls.with_label_values(&[code]).inc();
    grpc::respond(outcome)
}

impl Service {
    async fn call(&self, method: &str, body: &[u8]) -> Result<Vec<u8>, Status> {
        Ok(match method {
            "Refresh" => self.provider.session().await.inventory(Duration::ZERO).await.map(|_| Vec::new())?,
            "Cleanup" => Vec::new(),
            "NodeGroups" => {
                let groups = self.inventory().await?.groups.iter().map(describe::node_group).collect();
                GroupsResponse { groups }.encode_to_vec()
            }
            "NodeGroupForNode" => {
                let node = node_id(decode::<GroupForNodeRequest>(body)?.node.unwrap_or_default());
                let seen = self.inventory().await?;
                let group = seen.machine_for(&node).and_then(|machine| seen.group(&machine.pool).ok());
                GroupForNodeResponse { group: Some(group.map(describe::node_group).unwrap_or_default()) }
                    .encode_to_vec()
            }
            "GPULabel" => GpuLabelResponse { label: GPU_LABEL.into() }.encode_to_vec(),
            "GetAvailableGPUTypes" => {
                let seen = self.inventory().await?;
                let types = seen.groups.iter().filter_map(|group| Some((group.labels.get(GPU_LABEL)?.to_string(), ())));
                GpuTypesResponse { types: types.collect() }.encode_to_vec()
            }
            "NodeGroupTargetSize" => {
                let GroupRequest { id } = decode(body)?;
                TargetSizeResponse { target_size: self.inventory().await?.group(&id)?.quantity }.encode_to_vec()
            }
            "NodeGroupNodes" => {
                let GroupRequest { id } = decode(body)?;
                let seen = self.inventory().await?;
                let instances = describe::instances(&seen, seen.group(&id)?, self.provision_timeout, Timestamp::now());
                InstancesResponse { instances }.encode_to_vec()
            }
            "NodeGroupTemplateNodeInfo" => self.template(decode(body)?).await?.encode_to_vec(),
            "NodeGroupIncreaseSize" => {
                let ResizeRequest { id, delta } = decode(body)?;
                self.resize(id, Request::Increase(delta)).await?
            }
            "NodeGroupDecreaseTargetSize" => {
                let ResizeRequest { id, delta } = decode(body)?;
                self.resize(id, Request::Decrease(delta)).await?
            }
            "NodeGroupDeleteNodes" => {
                let DeleteNodesRequest { id, nodes } = decode(body)?;
                self.resize(id, Request::Delete(nodes.into_iter().map(node_id).collect())).await?
            }
            "PricingNodePrice" | "PricingPodPrice" => Err(Status::new(Code::Unimplemented, "Rancher has no prices"))?,
            "NodeGroupGetOptions" => Err(Status::new(Code::Unimplemented, "the autoscaler's own options apply"))?,
            _ => Err(Status::new(Code::Unimplemented, format!("no such method under {SERVICE}")))?,
        })
    }

    async fn inventory(&self) -> Result<Arc<Inventory>, Error> {
        self.provider.session().await.inventory(FRESH_ENOUGH).await
    }

    async fn template(&self, GroupRequest { id }: GroupRequest) -> Result<TemplateResponse, Status> {
        let mut session = self.provider.session().await;
        let seen = session.inventory(FRESH_ENOUGH).await?;
        let group = seen.group(&id)?;
        if !group.declares_size() {
            // This status makes the autoscaler copy one of the pool's nodes, and carry on if there is none.
            let fix = format!("machine pool {id:?} needs resource-cpu and resource-memory to grow from zero");
            return Err(Status::new(Code::Unimplemented, fix));
        }
        let node = Some(describe::template(session.cluster_name(), group));
        Ok(TemplateResponse { until_1_34: node.clone(), since_1_35: node })
    }

    /// A caller that gives up before its turn changes nothing. Once begun, a resize is seen through.
    async fn resize(&self, pool: String, request: Request) -> Result<Vec<u8>, Status> {
        let mut session = self.provider.session().await;
        let work = self.in_flight.spawn(async move {
            let outcome = session.resize(&pool, &request).await;
            outcome.inspect_err(|error| warn!("a resize for cluster-autoscaler failed: {error}"))
        });
        work.await.map_err(|error| Status::new(Code::Internal, error))??;
        Ok(Vec::new())
    }
}

fn node_id(mut node: NodeRef) -> NodeId {
    NodeId { provider_id: node.provider_id, machine_name: node.annotations.remove(NODE_ANNOTATION).unwrap_or_default() }
}
