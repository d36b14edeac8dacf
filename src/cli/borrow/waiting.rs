//! Waits in line, and shows the leader that someone still does.

use anyhow::{Result, bail};
use tokio::time::{MissedTickBehavior, timeout};

use super::command::Stopwatch;
use super::note;
use crate::actions::borrow::{has_its_units, how_it_ended, waiting};
use crate::actions::loan::{Attendance, Loan};
use crate::api::Claim;
use crate::api::loan::{LONGEST_SILENCE, SIGN_OF_LIFE_EVERY};

/// The Claim with its units. `None` if it went while no sign of life could be given, as when a laptop sleeps.
pub async fn wait_in_line(loan: &mut Loan) -> Result<Option<Claim>> {
    let (mut shown, mut last_sign) = (String::new(), Stopwatch::started(Default::default()));
    let mut signs = tokio::time::interval_at(tokio::time::Instant::now() + SIGN_OF_LIFE_EVERY, SIGN_OF_LIFE_EVERY);
    signs.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut latest = loan.latest();
    loop {
        let Some(claim) = latest.as_ref().filter(|claim| !claim.is_deleted() && !claim.is_expired()) else {
            if latest.as_ref().is_none_or(Claim::is_deleted)
                && last_sign.elapsed() + SIGN_OF_LIFE_EVERY / 2 >= LONGEST_SILENCE
            {
                return Ok(None);
            }
            bail!("nothing is borrowed, since {}", how_it_ended(latest.as_ref()));
        };
        if has_its_units(claim) {
            return Ok(latest);
        }
        if let Some(line) = waiting(claim).filter(|line| !claim.is_allocated() && *line != shown) {
            note(&line);
            shown = line;
        }
        // A booking stands whether or not anyone waits for it.
        let is_attended = claim.sign_of_life().is_some();
        if !is_attended {
            last_sign = Stopwatch::started(Default::default());
        }
        tokio::select! {
            changed = loan.next() => latest = changed,
            _ = signs.tick(), if is_attended => {
                match timeout(SIGN_OF_LIFE_EVERY, loan.attend(Attendance::Waiting)).await {
                    Ok(Ok(claim)) if !claim.is_deleted() => last_sign = Stopwatch::started(Default::default()),
                    Ok(Err(error)) if error.lacks_a_role() => bail!("cannot keep its place in line, which needs patch on claims: {error}"),
                    _ => {}
                }
            }
        }
    }
}
