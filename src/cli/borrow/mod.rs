//! `berth borrow`, `extend` and `return`: units for a person or a CI job, held by an Immediate Claim.

mod booking;
mod command;
mod guard;
mod waiting;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use self::command::{Interruptions, Run};
pub use self::guard::{TetherArgs, tether};
use self::waiting::wait_in_line;
use super::looking::object_name;
use crate::actions::borrow::{self, Request, borrowed, check_length, how_it_ended, read_pool, seconds, until_booked};
use crate::actions::loan::{Attendance, Loan};
use crate::actions::parameters;
use crate::api::Claim;
use crate::cluster::client::{ApiClient, ApiError};
use crate::cluster::connect::ClusterArgs;
use crate::facts::pool::PoolEntry;
use crate::model::variables::Supply;
use crate::report::words::lasting;
use crate::terminal::harmless;

const DEFAULT_SECONDS: u32 = 3_600;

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
    /// For how long, as in 30m or 2h [default: 1h if the pool allows it, or for as long as the command runs]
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
    let renewed = has_command && args.at.is_none();
    let pool = read_pool(&client, &args.pool).await?;
    check_length(&pool, args.time)?;
    let limit = args.time.or(pool.spec.hold_limit(Some(DEFAULT_SECONDS)).filter(|_| !renewed));
    let seconds = if renewed { Some(args.grace.min(limit.unwrap_or(u32::MAX))) } else { limit };
    let BorrowArgs { count, at, name, .. } = args;
    let request =
        Request { pool: args.pool, count, selector: args.select.unwrap_or_default(), seconds, at, name, renewed };
    let attendance = if at.is_some() { Attendance::Left } else { Attendance::Waiting };
    let mut loan = request.open_in(&pool, &client, &namespace, attendance).await?;

    let take = async {
        if at.is_some() {
            let (booked, message) = until_booked(&mut loan, &pool).await?;
            note(message);
            if !has_command {
                return Ok((Vec::new(), booked));
            }
        }
        loop {
            if let Some(claim) = wait_in_line(&mut loan).await? {
                // It may have changed during a long wait.
                let pool = read_pool(&client, &request.pool).await?;
                let variables = variables(&client, &pool, &claim).await?;
                take_over(&loan, if has_command { Attendance::Running } else { Attendance::Left }).await?;
                describe(&pool, &claim, limit);
                return anyhow::Ok((variables, claim));
            }
            note("Its place in line was lost while this machine was out of touch. Joining the line again.");
            loan = request.open_in(&pool, &client, &namespace, attendance).await?;
        }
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
            match super::print(&exports(&variables, std::io::stdout().is_terminal())) {
                Ok(()) => return Ok(ExitCode::SUCCESS),
                Err(error) => Err(error),
            }
        }
        Ok((variables, _)) => {
            client.leave_stdin();
            let run = Run { command: &args.command, variables, grace: args.grace, limit };
            let outcome = run.while_held(&mut loan, interruptions).await;
            // If this fails, the units only go back a few seconds later.
            loan.attend(Attendance::Left).await.ok();
            outcome
        }
        Err(error) => Err(error),
    };
    if let Err(error) = loan.give_back().await {
        note(format!("warning: cannot delete claim {}, so it stays until it expires: {error}", loan.name()));
    }
    outcome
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

async fn variables(client: &ApiClient, pool: &PoolEntry, claim: &Claim) -> Result<Vec<(String, String)>> {
    let mut supply = Supply { count: claim.spec.count, ..Supply::default() };
    supply.pool_parameters = parameters::of_loan(client, pool, claim)
        .await
        .context("nothing is borrowed, since the pool's parameters cannot be read")?;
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
