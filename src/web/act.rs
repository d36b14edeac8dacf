//! The routes that write, each as the command of its name does.

use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Site;
use super::reply::{ObjectName, Refusal, Reply, json};
use crate::Name;
use crate::actions::borrow::{self, Request};
use crate::actions::taint::{self, Manner, Place, Transcript};
use crate::cluster::client::ApiClient;
use crate::eviction::notation::TaintPattern;

#[derive(Deserialize)]
struct Borrow {
    pool: ObjectName,
    namespace: ObjectName,
    count: NonZeroU32,
    selector: Option<String>,
    seconds: NonZeroU32,
    at: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Borrowed {
    namespace: ObjectName,
    name: ObjectName,
}

#[derive(Deserialize)]
struct Extension {
    #[serde(flatten)]
    claim: Borrowed,
    seconds: NonZeroU32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Tainting {
    pool: ObjectName,
    device: Option<Name>,
    node: Option<Name>,
    key: String,
    value: Option<String>,
    effect: String,
    #[serde(default)]
    dry_run: bool,
}

pub async fn act(State(site): State<Arc<Site>>, Path(action): Path<String>, body: Bytes) -> Reply {
    if site.read_only {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "this page was started with --read-only"));
    }
    // In a task of its own, so that a browser that hangs up leaves nothing half done.
    let done = tokio::spawn(async move { carry_out(&site.lookout.client, &action, &body).await });
    json(&done.await.map_err(anyhow::Error::from)??)
}

async fn carry_out(client: &ApiClient, action: &str, body: &[u8]) -> Result<Value> {
    let message = match action {
        "borrow" => return take(client, serde_json::from_slice(body)?).await,
        "extend" => {
            let Extension { claim, seconds } = serde_json::from_slice(body)?;
            borrow::extend(client, &claim.namespace.0, &claim.name.0, seconds.get()).await?
        }
        "return" => {
            let Borrowed { namespace, name } = serde_json::from_slice(body)?;
            borrow::give_back(client, &namespace.0, &name.0).await?
        }
        "taint" | "untaint" => change_taint(client, serde_json::from_slice(body)?, action == "taint").await?,
        _ => anyhow::bail!("there is no such action"),
    };
    Ok(json!({"message": message.trim_end()}))
}

async fn take(client: &ApiClient, Borrow { pool, namespace, count, selector, seconds, at }: Borrow) -> Result<Value> {
    anyhow::ensure!(at.is_none_or(|at| at > Timestamp::now()), "that time has passed");
    let (count, selector, seconds) = (count.get(), selector.unwrap_or_default(), Some(seconds.get()));
    let request = Request { pool: pool.0, count, selector, seconds, at, name: None, renewed: false, part_of: None };
    let (mut loan, pool) = request.open(client, &namespace.0).await?;
    let message = match at {
        None => borrow::first_answer(&mut loan, &pool).await,
        Some(_) => match borrow::until_booked(&mut loan, &pool).await {
            Ok((_, message)) => message,
            Err(error) => return loan.give_back().await.map_err(Into::into).and(Err(error)),
        },
    };
    Ok(json!({"message": message, "name": loan.name()}))
}

async fn change_taint(client: &ApiClient, asked: Tainting, adds: bool) -> Result<String> {
    let given = |name: Option<Name>| name.filter(|name| !name.is_empty());
    let place = Place { pool: asked.pool.0.into(), node: given(asked.node), device: given(asked.device) };
    let value = asked.value.filter(|value| !value.is_empty()).map(|value| format!("={value}")).unwrap_or_default();
    let spelt = format!("{}{value}:{}", asked.key.trim(), asked.effect);
    let (mut transcript, manner) = (Transcript::default(), Manner { dry_run: asked.dry_run, ..Manner::default() });
    if adds {
        let taints = vec![taint::to_add(&spelt).map_err(|cause| anyhow!(cause))?];
        taint::add(client, &place, taints, manner, &mut transcript).await?;
    } else {
        let pattern: TaintPattern = spelt.parse().map_err(|cause: String| anyhow!(cause))?;
        taint::remove(client, &place, &[pattern], manner, &mut transcript).await?;
    }
    Ok(transcript.said + &transcript.warnings.join("\n"))
}
