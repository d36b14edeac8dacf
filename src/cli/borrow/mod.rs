//! `berth borrow`, `extend` and `return`: units for a person or a CI job, held by an Immediate Claim.

mod booking;
mod command;
mod loan;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use self::command::{Interruptions, Run};
pub use self::command::{TetherArgs, tether};
use self::loan::Loan;
use super::looking::object_name;
use super::meter_source::duration;
use crate::api::path::{CONFIG_MAPS, Kind};
use crate::api::{CLAIMS, Claim, MAX_HOLD_SECONDS, POOLS, Pool};
use crate::cluster::client::ApiClient;
use crate::cluster::connect::ClusterArgs;
use crate::facts::Facts;
use crate::facts::pool::PoolEntry;
use crate::model::variables::Supply;
use crate::report::words::{counted, ordinal, span};
use crate::terminal::harmless;

const DEFAULT_TIME: Duration = Duration::from_secs(3_600);

#[derive(clap::Args)]
struct Place {
    /// Where the Claim is [default: that of the kubeconfig's context]
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth borrow rigs --select model=x --for 1h
  eval \"$(berth borrow rigs --select name=rig-7)\"
  berth borrow matlab -- make test")]
pub struct BorrowArgs {
    #[arg(value_parser = object_name)]
    pool: String,
    /// How many units
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Which devices will do, as in model=x,firmware>=2.1
    #[arg(long, value_name = "SELECTOR")]
    select: Option<String>,
    /// For how long, as in 30m or 2h [default: 1h, or for as long as the command runs]
    #[arg(long = "for", value_name = "DURATION", value_parser = seconds)]
    time: Option<u32>,
    /// Book it from then on, in your time zone: 09:00, "tomorrow 09:00", "monday 14:30" or "2027-01-04 09:00"
    #[arg(long, value_name = "TIME", value_parser = booking::parse)]
    at: Option<Timestamp>,
    /// The Claim's name [default: the pool's, with a random ending]
    #[arg(long, value_parser = object_name)]
    name: Option<String>,
    /// With a command: the units come back this long after the last sign of life from here
    #[arg(long, default_value = "2m", value_name = "DURATION", value_parser = seconds)]
    grace: u32,
    #[command(flatten)]
    place: Place,
    /// Run this with the variables set, and give the units back when it ends
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct ExtendArgs {
    /// The Claim's name, as `berth borrow` printed it
    #[arg(value_parser = object_name)]
    name: String,
    /// How much longer, as in 30m or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = seconds)]
    time: u32,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct ReturnArgs {
    /// The Claim's name, as `berth borrow` printed it
    #[arg(value_parser = object_name)]
    name: String,
    #[command(flatten)]
    place: Place,
}

fn seconds(text: &str) -> Result<u32, &'static str> {
    let days = text.trim().strip_suffix('d').and_then(|days| days.parse::<u32>().ok());
    let time = days.map_or_else(|| duration(text), |days| Ok(Duration::from_secs(u64::from(days) * 86_400)));
    let seconds = time.ok().and_then(|time| u32::try_from(time.as_secs()).ok());
    seconds.filter(|seconds| (1..=MAX_HOLD_SECONDS).contains(seconds)).ok_or("write a time such as 30m, 2h or 3d")
}

fn note(text: impl AsRef<str>) {
    eprintln!("{}", harmless(text.as_ref()));
}

impl Place {
    async fn connect(&self) -> Result<(ApiClient, String)> {
        let client = self.cluster.connect().await?.patient();
        let namespace = self.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        Ok((client, namespace))
    }

    async fn find(&self, name: &str) -> Result<(Loan, Claim)> {
        let (client, namespace) = self.connect().await?;
        let claim: Claim = (client.get(CLAIMS.one(&namespace, name)).await?).with_context(|| {
            format!("there is no claim {name} in namespace {namespace}; `kubectl get claims` lists them")
        })?;
        Ok((Loan::follow(client, &claim), claim))
    }
}

pub async fn borrow(args: BorrowArgs) -> Result<ExitCode> {
    let mut interruptions = Interruptions::listen()?;
    let (client, namespace) = args.place.connect().await?;
    let facts = read_pool(&client, &args.pool).await?;
    let pool = &facts.pools[args.pool.as_str()];
    let selector = args.select.as_deref().unwrap_or_default().trim();
    if !selector.is_empty()
        && let Some(shortfall) =
            pool.catalogue.shortfall(&args.pool, selector, args.count).map_err(anyhow::Error::msg)?
    {
        bail!("{}", harmless(&shortfall));
    }
    if let Some(most) = pool.status.capacity.filter(|most| *most < args.count.into()) {
        bail!("pool {} has only {}", args.pool, counted(most, "unit"));
    }
    let has_command = !args.command.is_empty();
    let is_renewed = has_command && args.at.is_none();
    let limit = args.time.or((!is_renewed).then_some(DEFAULT_TIME.as_secs() as u32));
    let first = if is_renewed { Some(args.grace.min(limit.unwrap_or(u32::MAX))) } else { limit };
    let spec = json!({
        "pool": args.pool, "count": args.count, "allocationMode": "Immediate", "holdSeconds": first, "notBefore": args.at,
        "selector": Some(selector).filter(|text| !text.is_empty()), "renewed": is_renewed, "borrower": who_am_i(&client).await?,
    });
    let metadata =
        args.name.as_ref().map_or(json!({"generateName": format!("{:.50}-", args.pool)}), |name| json!({"name": name}));
    let claim = json!({"apiVersion": CLAIMS.api_version, "kind": CLAIMS.kind, "metadata": metadata, "spec": spec});
    let made = client.create(CLAIMS.all(&namespace), &claim).await;
    let claim: Claim = made
        .with_context(|| format!("cannot make the Claim in namespace {namespace}, which needs the role edit there"))?;
    let mut loan = Loan::follow(client.clone(), &claim);

    let take = async {
        if let Some(start) = args.at {
            let booked = booking::until_certain(&mut loan).await?;
            let end = crate::facts::time_limits::later(start, pool.spec.hold_limit(limit).unwrap_or(0));
            let ([from, to], units) = ([start, end].map(booking::local), booked.status.booked_devices.join(", "));
            note(format!("Booked {units} of {} as claim {}, from {from} to {to}.", args.pool, booked.metadata.name));
            if !has_command {
                return Ok((Vec::new(), booked));
            }
        }
        let claim = wait_in_line(&mut loan).await?;
        // It may have changed during a long wait.
        let facts = read_pool(&client, &args.pool).await?;
        let pool = &facts.pools[args.pool.as_str()];
        describe(pool, &claim, limit);
        anyhow::Ok((variables(&client, pool, &claim).await?, claim))
    };
    let taken = tokio::select! {
        taken = take => taken,
        _ = interruptions.next() => Err(anyhow::anyhow!("interrupted; nothing is borrowed")),
    };
    let outcome = match taken {
        Ok((variables, claim)) if !has_command => {
            let (program, name) = (super::plugin::program(), &claim.metadata.name);
            note(format!(
                "`{program} return -n {namespace} {name}` gives it back, and `{program} extend` keeps it longer."
            ));
            return super::print(&exports(&variables, std::io::stdout().is_terminal())).map(|()| ExitCode::SUCCESS);
        }
        Ok((variables, _)) => {
            Run { command: &args.command, variables, grace: args.grace, limit }
                .while_held(&mut loan, interruptions)
                .await
        }
        Err(error) => Err(error),
    };
    if let Err(error) = loan.give_back().await {
        note(format!("warning: cannot delete claim {}, so it stays until it expires: {error}", claim.metadata.name));
    }
    outcome
}

async fn read_pool(client: &ApiClient, name: &str) -> Result<Facts> {
    let found: Option<Pool> =
        client.get(POOLS.one("", name)).await.context("cannot read the Pool, which needs get on pools.berth.dev")?;
    let mut facts = Facts::default();
    facts.apply_pool(found.with_context(|| format!("there is no pool {name}; `kubectl get pools` lists them"))?);
    Ok(facts)
}

async fn who_am_i(client: &ApiClient) -> Result<Value> {
    let reviews = Kind::new("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews");
    let review = json!({"apiVersion": reviews.api_version, "kind": reviews.kind});
    Ok(client.create::<Value>(reviews.all(""), &review).await?["status"]["userInfo"]["username"].take())
}

async fn wait_in_line(loan: &mut Loan) -> Result<Claim> {
    let (mut shown, mut is_first) = (String::new(), true);
    loop {
        let claim = if std::mem::take(&mut is_first) { loan.latest() } else { loan.next().await };
        let claim = claim.context("its Claim was deleted")?;
        ensure!(!claim.is_expired() && !claim.is_deleted(), "its Claim has expired or was deleted");
        if claim.is_allocated() && claim.status.expires_at.is_some() {
            return Ok(claim);
        }
        let Some(cause) = claim.status.conditions.first() else { continue };
        let place = match claim.status.place {
            None => String::new(),
            Some(place @ ..=10) => format!(", {} in line", ordinal(place as usize)),
            Some(place) => format!(", among the first {place} in line"),
        };
        let line = format!("Waiting{place}: {}.", cause.message);
        if !claim.is_allocated() && line != shown {
            note(&line);
            shown = line;
        }
    }
}

fn describe(pool: &PoolEntry, claim: &Claim, asked: Option<u32>) {
    let (name, devices) = (&pool.meta.name, &claim.status.devices);
    let units = if pool.has_tokens() { counted(claim.spec.count, "token") } else { devices.join(", ") };
    let until = claim.status.expires_at.filter(|_| !claim.spec.renewed).map(|end| format!(", until {}", when(end)));
    note(format!("Borrowed {units} of {name} as claim {}{}.", claim.metadata.name, until.unwrap_or_default()));
    if let Some(most) = pool.spec.max_hold_seconds.filter(|most| asked.is_none_or(|asked| asked > *most)) {
        note(format!(
            "Pool {name} lends for at most {}.",
            span(Timestamp::UNIX_EPOCH, Timestamp::constant(most.into(), 0))
        ));
    }
    let listed = pool.spec.devices.iter().flatten();
    for device in listed
        .filter(|each| devices.contains(&each.name) && pool.usage.domain(&claim.status.node_name) == each.node_name)
    {
        device.attributes.iter().for_each(|(key, value)| note(format!("  {}: {key}={value}", device.name)));
    }
}

fn when(end: Timestamp) -> String {
    format!("{} ({} from now)", booking::local(end), span(Timestamp::now(), end))
}

async fn variables(client: &ApiClient, pool: &PoolEntry, claim: &Claim) -> Result<Vec<(String, String)>> {
    let mut supply = Supply { count: claim.spec.count, ..Supply::default() };
    if let Some(source) = &pool.spec.parameters_ref {
        match client.get_existing::<Value>(CONFIG_MAPS.one(&source.namespace, &source.name)).await {
            Ok(mut found) => supply.pool_parameters = serde_json::from_value(found["data"].take()).unwrap_or_default(),
            Err(error) => note(format!("warning: the pool's parameters are left out: {error}")),
        }
    }
    let variables =
        pool.variables(supply, &claim.status.node_name, &claim.status.devices).map_err(anyhow::Error::msg)?;
    Ok(variables.into_iter().chain([("BERTH_CLAIM".into(), claim.metadata.name.to_string())]).collect())
}

/// For a shell to evaluate. A terminal is shown control characters spelt out.
fn exports(variables: &[(String, String)], is_shown: bool) -> String {
    let export = |(name, value): &(String, String)| {
        let value = if is_shown { harmless(value) } else { value.clone() };
        match name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            true => format!("export {name}='{}'\n", value.replace('\'', r"'\''")),
            false => format!("# no shell variable can be named {name:?}\n"),
        }
    };
    variables.iter().map(export).collect()
}

pub async fn extend(ExtendArgs { name, time, place }: ExtendArgs) -> Result<()> {
    let (mut loan, claim) = place.find(&name).await?;
    ensure!(!claim.is_expired(), "claim {name} has expired, and takes nothing again; borrow anew");
    ensure!(!claim.spec.renewed, "claim {name} lasts for as long as its command runs, and cannot be extended");
    let held = claim.granted_limit().map(|limit| limit.seconds).or(claim.spec.hold_seconds);
    let held = held.with_context(|| format!("claim {name} has no time limit"))?;
    let generation = loan.set_hold_seconds(held.saturating_add(time), Some(&claim)).await?;
    let is_seen = |now: &Claim| now.is_expired() || now.status.observed_generation >= Some(generation);
    let now = loan
        .until(is_seen)
        .await
        .context("the Claim asks for longer now, but Berth has not answered; check that it runs")?;
    let now = now.filter(|now| !now.is_expired()).with_context(|| format!("claim {name} ended meanwhile"))?;
    let Some((before, end)) = claim.status.expires_at.zip(now.status.expires_at) else {
        return super::print(&format!("Claim {name} will have its units for that much longer, once it gets them.\n"));
    };
    let most =
        read_pool(&place.connect().await?.0, &claim.spec.pool).await?.pools[&claim.spec.pool].spec.max_hold_seconds;
    let capped = match now.granted_limit().map(|limit| limit.seconds) {
        granted if granted == most => format!("pool {} lends for no longer, by its maxHoldSeconds", claim.spec.pool),
        _ => "a booking, a large ask or a gang counts on its units then".into(),
    };
    ensure!(end > before, "claim {name} still ends at {}: {capped}", when(end));
    let remark = if end.duration_since(before).as_secs() < time.into() { format!(": {capped}") } else { String::new() };
    super::print(&format!("Claim {name} now ends at {}{remark}.\n", when(end)))
}

pub async fn give_back(ReturnArgs { name, place }: ReturnArgs) -> Result<()> {
    let (mut loan, claim) = place.find(&name).await?;
    loan.give_back().await?;
    let gone = loan.until(|claim| claim.is_deleted() && !claim.status.pods.is_empty()).await;
    super::print(&match gone
        .context("the Claim is being deleted, but Berth has not let its units go; check that it runs")?
    {
        Some(used) => format!(
            "Claim {name} goes, and its units come back, when its {} ended.\n",
            match used.status.pods.len() {
                1 => "pod has".into(),
                pods => format!("{pods} pods have"),
            }
        ),
        None => format!("Returned claim {name} of pool {}.\n", claim.spec.pool),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_gets_each_value_as_it_is() {
        let value = "it's $(rm -r x) `y` \"z\"\n\\";
        let script =
            exports(&[("A".into(), value.into()), ("b.c\necho".into(), "x".into())], false) + "printf %s \"$A\"";
        let output = std::process::Command::new("sh").args(["-c", &script]).env_clear().output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), value);
    }

    #[test]
    fn times_are_whole_seconds() {
        assert_eq!(["90s", "1h30m", "2d"].map(seconds), [Ok(90), Ok(5_400), Ok(172_800)]);
        assert!(["0s", "1", "-1h", "500ms", "99999d"].into_iter().all(|text| seconds(text).is_err()));
    }
}
