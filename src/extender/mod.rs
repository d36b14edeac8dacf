//! The extender listener's routes. Each decodes, asks the allocator and encodes. `backlog`,
//! `handover` and `linger` say when filter's answer is worth holding back for a moment.

mod backlog;
mod handover;
mod linger;
pub mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use axum::routing::post;
use futures::FutureExt;
use http::StatusCode;
use serde_json::json;
use tokio::time::Instant;

use self::backlog::Backlog;
use self::handover::Handover;
use self::linger::Linger;
use self::wire::{BindArgs, HostScore, PreemptArgs, Question};
use crate::allocator::Allocator;
use crate::api::meta::ObjectRef;
use crate::dispatch::score::{score, shares_units};
use crate::facts::asker::{Asker, REASON_PREFIX};
use crate::facts::pool::PoolEntry;
use crate::model::shape::Shape;
use crate::plan::worth_preempting;
use crate::server::body::{BodyError, BodyLimits, Received, json_reply};
use crate::terminal::harmless;

/// 5,000 whole nodes, as sent without `nodeCacheCapable`, come to about half of this.
const MAX_BODY: usize = 128 << 20;
const MAX_MEMORY: usize = 256 << 20;
/// One reason for one ask on one node, while the reply is made.
const REASON_BYTES: usize = 512;

struct Extender {
    allocator: Arc<Allocator>,
    limits: BodyLimits,
    backlog: Backlog,
    handover: Handover,
    linger: Arc<Linger>,
    shortlist: usize,
}

type Answer = Result<Response, String>;

/// `shortlist` is how many of a long list of passing nodes go back to the scheduler; 0 for all.
pub fn routes(allocator: &Arc<Allocator>, shortlist: usize) -> Router {
    let limits = BodyLimits::new(MAX_BODY, MAX_MEMORY);
    let extender = Arc::new(Extender {
        allocator: allocator.clone(),
        limits,
        backlog: Backlog::default(),
        handover: Handover::default(),
        linger: Linger::start(&allocator.store),
        shortlist,
    });
    // The scheduler shows `Error` only from a 200, and only these verbs' replies have one.
    let (shown, hidden) = (StatusCode::OK, StatusCode::BAD_REQUEST);
    Router::new()
        .merge(route(&extender, "/filter", shown, filter))
        .merge(route(&extender, "/prioritize", hidden, prioritize))
        .merge(route(&extender, "/bind", shown, bind))
        .merge(route(&extender, "/preempt", hidden, preempt))
        .merge(route(&extender, "/unsuitable-nodes", shown, unsuitable_nodes))
}

fn route<F>(
    extender: &Arc<Extender>,
    path: &'static str,
    on_error: StatusCode,
    handler: fn(Arc<Extender>, Received) -> F,
) -> Router
where
    F: Future<Output = Answer> + Send + 'static,
{
    let extender = extender.clone();
    let duration = extender.allocator.context.metrics.request_duration.with_label_values(&[path]);
    let serve = move |body: Body| async move {
        let _timer = duration.start_timer();
        let answer = match extender.limits.read(body).await {
            Ok(body) if extender.allocator.store.is_synced() => handler(extender, body).await,
            Ok(_) => Err("Berth is still reading the cluster; see its /readyz".into()),
            Err(error) => Err(error.to_string()),
        };
        // The scheduler copies this into an Event.
        let refuse = |error: String| json!({"Error": format!("{REASON_PREFIX}{}", harmless(&error))});
        answer.unwrap_or_else(|error| json_reply(on_error, &refuse(error)))
    };
    Router::new().route(path, post(serve))
}

fn answer(body: &Received, reply: &impl serde::Serialize) -> Answer {
    body.memory.reply(reply).map_err(cannot_answer)
}

fn cannot_answer(error: BodyError) -> String {
    format!("cannot answer the request: {error}")
}

async fn filter(extender: Arc<Extender>, body: Received) -> Answer {
    let question = Question::decode(&body)?;
    let (pod, offered) = (&question.pod, question.offered());
    let (uid, shape) = (&pod.metadata.uid, Shape::checked(pod)?);
    let store = &extender.allocator.store;
    let judge = || store.update(|state| state.filter(pod, &shape, &offered, extender.shortlist, Instant::now()));
    let (pools, shares, is_tied) = store.read(|state| {
        let pools = state.pools_of(&shape);
        let is_tied = pools.iter().any(|pool| state.pools.get(pool).is_some_and(PoolEntry::ties_claims_to_a_node));
        (pools, shares_units(state, &shape), is_tied)
    });
    // Sharers must follow the first to its node, however much room there is.
    if shares {
        extender.handover.settle(uid, &pools, 0).await;
    }
    let mut filtered = judge();
    let spare = filtered.passed.iter().map(|node| node.spare).min().unwrap_or(0);
    if (!shares && extender.handover.settle(uid, &pools, spare).await)
        || (!filtered.any_pass() && extender.linger.for_turn(store, uid, &pools).await)
    {
        filtered = judge();
    }
    if filtered.any_pass() {
        extender.backlog.make_room().await;
        // Otherwise, what is set aside is just what its bind will take.
        if shares || (is_tied && filtered.passed.len() > 1) {
            let units = shape.units.iter().map(|(_, count)| i64::from(*count)).sum::<i64>() + shape.claims.len() as i64;
            extender.handover.passed(uid, pools, units);
        }
    }
    answer(&body, &question.reply(&offered, &filtered))
}

async fn prioritize(extender: Arc<Extender>, body: Received) -> Answer {
    let question = Question::decode(&body)?;
    let offered = question.offered();
    let names: Vec<&str> = offered.iter().map(|offer| offer.name).collect();
    let shape = Shape::checked(&question.pod)?;
    let scores = extender.allocator.store.read(|state| score(state, &shape, question.pod.has_preferences(), &names));
    let reply: Vec<HostScore> = names.into_iter().zip(scores).map(|(host, score)| HostScore { host, score }).collect();
    answer(&body, &reply)
}

async fn bind(extender: Arc<Extender>, body: Received) -> Answer {
    let BindArgs { name, namespace, uid, node } = wire::decode(&body.memory, &body.bytes)?;
    if [&name, &namespace, &uid, &node].iter().any(|field| field.is_empty() || field.len() > 253) {
        return Err("PodName, PodNamespace, PodUID and Node must each have 1 to 253 characters".into());
    }
    let tasks = extender.allocator.context.tasks.in_flight.clone();
    // A task of its own, so that a caller who hangs up does not leave the bind half done.
    let done = tasks.spawn(async move {
        let (pod, _counted) = (ObjectRef { namespace, name, uid }, extender.backlog.count_bind());
        let mut bind = std::pin::pin!(extender.allocator.bind(&pod, &node));
        // Up to its first wait, a bind reserves its units in memory.
        let early = bind.as_mut().now_or_never();
        extender.handover.arrived(&pod.uid);
        match early {
            Some(outcome) => outcome,
            None => bind.await,
        }
    });
    done.await.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?;
    Ok(json_reply(StatusCode::OK, &json!({"Error": ""})))
}

async fn preempt(extender: Arc<Extender>, body: Received) -> Answer {
    let mut args: PreemptArgs = wire::decode(&body.memory, &body.bytes)?;
    let mut candidates = args.take_candidates();
    // The scheduler fails the whole attempt over a node with no victims.
    candidates.retain(|_, victims| !victims.pods.is_empty());
    let pod = Asker::new(&args.pod, Arc::new(Shape::checked(&args.pod)?));
    let victims =
        candidates.iter().map(|(node, victims)| (node, victims.pods.iter().map(|pod| pod.uid.as_str()).collect()));
    let worthwhile = extender.allocator.store.read(|state| worth_preempting(state, &pod, victims, crate::clock::now()));
    let kept: BTreeMap<_, _> = candidates.iter().filter(|(node, _)| worthwhile.contains(node)).collect();
    answer(&body, &BTreeMap::from([("NodeNameToMetaVictims", kept)]))
}

async fn unsuitable_nodes(extender: Arc<Extender>, body: Received) -> Answer {
    let question = Question::decode(&body)?;
    let (shape, offered) = (Shape::checked(&question.pod)?, question.offered());
    let names = || shape.all_units().map(|(pool, _)| pool).chain(&shape.claims);
    let for_each_node: usize = names().map(|name| REASON_BYTES + 2 * name.len()).sum();
    let reasons: usize = offered.iter().map(|offer| for_each_node + names().count() * offer.name.len()).sum();
    body.memory.take(reasons).map_err(cannot_answer)?;
    let asks = extender
        .allocator
        .store
        .update(|state| state.unsuitable(&shape, &question.pod.metadata.uid, &offered, Instant::now()));
    let asks = asks.into_iter().map(|ask| {
        json!({"Pool": ask.pool, "Claim": ask.claim.unwrap_or_default(), "UnsuitableNodes": BTreeMap::from_iter(ask.nodes)})
    });
    answer(&body, &json!({"Asks": Vec::from_iter(asks), "Error": ""}))
}
