//! `berth borrow`, `extend` and `return`: units for a person or a CI job, held by Immediate Claims.

mod booking;
mod command;
mod guard;
mod order;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use self::command::{Interruptions, Run};
pub use self::guard::{TetherArgs, tether};
use self::order::Order;
use self::waiting::wait_in_line;
use super::looking::object_name;
use crate::actions::borrow::{self, borrowed, how_it_ended, read_pool, seconds};
use crate::actions::loan::{Attendance, Loan};
use crate::actions::parameters;
use crate::api::Claim;
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::connect::ClusterArgs;
use crate::facts::pool::PoolEntry;
use crate::model::variables::{CHOSEN_VARIABLE, Supply};
use crate::report::words::lasting;
use crate::terminal::harmless;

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
  berth borrow matlab -- make test
  berth borrow 'hspice=1|hspice-mp=2,verdi=1' -- ./simulate")]
pub struct BorrowArgs {
    /// A pool's name, or asks written as in berth.dev/units. All of it is lent together or not at all
    ask: String,
    /// How many units of a pool that is named alone [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// Which devices will do, as in model=x,firmware>=2.1
    #[arg(long, value_name = "SELECTOR")]
    select: Option<String>,
    /// For how long, as in 30m or 2h [default: 1h if the pool allows it, or for as long as the command runs]
    #[arg(long = "for", value_name = "DURATION", value_parser = seconds)]
    time: Option<u32>,
    /// Book it from then on, in your time zone: 09:00, "tomorrow 09:00", "monday 14:30" or "2027-01-04 09:00"
    #[arg(long, value_name = "TIME", value_parser = booking::parse)]
    at: Option<Timestamp>,
    /// The loan's name [default: one with a random ending]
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
    /// The loan's name, as `berth borrow` printed it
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
    /// The loan's name, as `berth borrow` printed it
    #[arg(value_parser = object_name)]
    name: String,
    #[command(flatten)]
    place: Place,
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
}

pub async fn borrow(args: BorrowArgs) -> Result<ExitCode> {
    let mut interruptions = Interruptions::listen()?;
    let (client, namespace) = args.place.connect().await?;
    let has_command = !args.command.is_empty();
    let (order, mut loans) = (Order::new(&args, &client, &namespace).await?, Vec::new());
    let opened = order.open(&mut loans).await;

    let take = async {
        opened?;
        if args.at.is_some() {
            order.book(&mut loans).await?;
            if !has_command {
                return Ok(Vec::new());
            }
        }
        loop {
            if let Some(claims) = wait_in_line(&mut loans, &order.ways).await? {
                let attendance = if has_command { Attendance::Running } else { Attendance::Left };
                return take_up(&client, &order, &mut loans, &claims, attendance).await;
            }
            note("Its place in line was lost while this machine was out of touch. Joining the line again.");
            order.open(&mut loans).await?;
        }
    };
    let taken = tokio::select! {
        taken = take => taken,
        _ = interruptions.next() => Err(anyhow::anyhow!("interrupted; nothing is borrowed")),
    };
    let outcome = match taken {
        Ok(variables) if !has_command => {
            let (program, name) = (super::plugin::program(), order.name().unwrap_or(loans[0].name()));
            note(format!(
                "`{program} return -n {namespace} {name}` gives it back, and `{program} extend` keeps it longer."
            ));
            match super::print(&exports(&variables, std::io::stdout().is_terminal())) {
                Ok(()) => return Ok(ExitCode::SUCCESS),
                Err(error) => Err(error),
            }
        }
        Ok(variables) => {
            client.leave_stdin();
            let run = Run { command: &args.command, variables, grace: args.grace, limit: order.limit };
            let outcome = run.while_held(&mut loans, interruptions).await;
            // If this fails, the units only go back a few seconds later.
            futures::future::join_all(loans.iter().map(|loan| loan.attend(Attendance::Left))).await;
            outcome
        }
        Err(error) => Err(error),
    };
    give_all_back(&loans).await;
    outcome
}

async fn give_all_back(loans: &[Loan]) {
    for loan in loans {
        if let Err(error) = loan.give_back().await {
            note(format!("warning: cannot delete claim {}, so it stays until it expires: {error}", loan.name()));
        }
    }
}

/// Keeps the Claims that have their units and lets the other alternatives go. Returns the variables.
async fn take_up(
    client: &ApiClient,
    order: &Order<'_>,
    loans: &mut Vec<Loan>,
    claims: &[Claim],
    attendance: Attendance,
) -> Result<Vec<(String, String)>> {
    let (mut offered, mut pools) = (BTreeMap::<String, BTreeSet<String>>::new(), Vec::new());
    for claim in claims {
        // It may have changed during a long wait.
        let pool = read_pool(client, &claim.spec.pool).await?;
        for (name, value) in variables(client, &pool, claim).await? {
            offered.entry(name).or_default().insert(value);
        }
        pools.push(pool);
    }
    let unused =
        Vec::from_iter(loans.extract_if(.., |loan| claims.iter().all(|claim| claim.metadata.name != loan.name())));
    give_all_back(&unused).await;
    futures::future::try_join_all(loans.iter().map(|loan| take_over(loan, attendance))).await?;
    pools.iter().zip(claims).for_each(|(pool, claim)| describe(pool, claim, order.limit));

    let mut all = Vec::new();
    for (name, values) in offered {
        match <[String; 1]>::try_from(Vec::from_iter(values)) {
            Ok([value]) => all.push((name, value)),
            Err(_) => note(format!("warning: {name} is not set, because its pools disagree")),
        }
    }
    all.push(("BERTH_CLAIM".into(), order.name().unwrap_or(loans[0].name()).into()));
    let chosen = claims.iter().map(|claim| claim.spec.pool.as_str()).filter(|pool| order.asks.is_an_alternative(pool));
    let chosen = Vec::from_iter(chosen).join(",");
    all.extend((!chosen.is_empty()).then(|| (CHOSEN_VARIABLE.into(), chosen)));
    Ok(all)
}

/// Until this has succeeded, the leader may take the units back. It is tried for about as long as that takes.
async fn take_over(loan: &Loan, attendance: Attendance) -> Result<()> {
    let mut outcome = loan.attend(attendance).await;
    for pause in [1, 2, 4, 8] {
        if outcome.as_ref().is_err_and(ApiError::is_transient) {
            tokio::time::sleep(std::time::Duration::from_secs(pause)).await;
            outcome = loan.attend(attendance).await;
        }
    }
    let claim = outcome.context("nothing is borrowed, since its Claim cannot be marked as taken")?;
    ensure!(!claim.is_deleted() && !claim.is_expired(), "nothing is borrowed, since {}", how_it_ended(Some(&claim)));
    Ok(())
}

/// `eval "$(berth borrow …)"` has the status of what it is given, so a failure must give it one.
pub fn fail_eval(arguments: &[OsString]) {
    let has_command = arguments.iter().skip_while(|word| *word != "--").nth(1).is_some();
    if arguments.get(1).is_some_and(|word| word == "borrow") && !has_command && !std::io::stdout().is_terminal() {
        super::print("false\n").ok();
    }
}

fn describe(pool: &PoolEntry, claim: &Claim, asked: Option<u32>) {
    let (name, devices) = (&pool.meta.name, &claim.status.devices);
    note(borrowed(pool, claim));
    if let Some(most) = pool.spec.max_hold_seconds.filter(|most| asked.is_none_or(|asked| asked > *most)) {
        note(format!("Pool {name} lends for at most {}.", lasting(most.into())));
    }
    let listed = pool.spec.devices.iter().flatten();
    for device in listed
        .filter(|each| devices.contains(&each.name) && pool.usage.domain(&claim.status.node_name) == each.node_name)
    {
        device.attributes.iter().for_each(|(key, value)| note(format!("  {}: {key}={value}", device.name)));
    }
}

async fn variables(client: &ApiClient, pool: &PoolEntry, claim: &Claim) -> Result<BTreeMap<String, String>> {
    let mut supply = Supply { count: claim.spec.count, ..Supply::default() };
    supply.pool_parameters = parameters::of_loan(client, pool, claim)
        .await
        .context("nothing is borrowed, since the pool's parameters cannot be read")?;
    pool.variables(supply, &claim.status.node_name, &claim.status.devices).map_err(anyhow::Error::msg)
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
    let (client, namespace) = place.connect().await?;
    super::print(&(borrow::extend(&client, &namespace, &name, time).await? + "\n"))
}

pub async fn give_back(ReturnArgs { name, place }: ReturnArgs) -> Result<()> {
    let (client, namespace) = place.connect().await?;
    super::print(&(borrow::give_back(&client, &namespace, &name).await? + "\n"))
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
}
