//! Waits in line, and shows the leader that someone still does.

use anyhow::{Result, bail};
use futures::future::{join_all, select_all};
use tokio::time::{MissedTickBehavior, timeout};

use super::command::Stopwatch;
use super::note;
use crate::Name;
use crate::actions::borrow::{has_its_units, how_it_ended, waiting};
use crate::actions::loan::{Attendance, Loan};
use crate::api::Claim;
use crate::api::loan::{LONGEST_SILENCE, SIGN_OF_LIFE_EVERY};

/// The Claims of the way that has its units; each way is a list of pools. `None` if a Claim went while no sign of
/// life could be given, as when a laptop sleeps.
pub async fn wait_in_line(loans: &mut [Loan], ways: &[Vec<Name>]) -> Result<Option<Vec<Claim>>> {
    let (mut shown, mut last_sign) = (vec![String::new(); loans.len()], Stopwatch::started(Default::default()));
    let mut signs = tokio::time::interval_at(tokio::time::Instant::now() + SIGN_OF_LIFE_EVERY, SIGN_OF_LIFE_EVERY);
    signs.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut claims = Vec::new();
        for latest in loans.iter().map(Loan::latest) {
            let may_be_deserted = last_sign.elapsed() + SIGN_OF_LIFE_EVERY / 2 >= LONGEST_SILENCE;
            match latest {
                Some(claim) if !claim.is_deleted() && !claim.is_expired() => claims.push(claim),
                gone if gone.as_ref().is_none_or(Claim::is_deleted) && may_be_deserted => return Ok(None),
                ended => bail!("nothing is borrowed, since {}", how_it_ended(ended.as_ref())),
            }
        }
        let served =
            |pool: &Name| claims.iter().find(|claim| claim.spec.pool == *pool && has_its_units(claim)).cloned();
        if let Some(way) = ways.iter().find_map(|way| way.iter().map(served).collect()) {
            return Ok(Some(way));
        }
        // A part with no place has been passed over, or waits for the others to be made.
        let tells = |claim: &Claim| !claim.is_allocated() && (claim.loan().is_none() || claim.status.place.is_some());
        for (claim, shown) in claims.iter().zip(&mut shown).filter(|(claim, _)| tells(claim)) {
            if let Some(line) = waiting(claim).filter(|line| line != shown) {
                note(&line);
                *shown = line;
            }
        }
        // A booking stands whether or not anyone waits for it.
        let is_attended = claims.iter().any(|claim| claim.sign_of_life().is_some());
        if !is_attended {
            last_sign = Stopwatch::started(Default::default());
        }
        let is_due = tokio::select! {
            _ = select_all(loans.iter_mut().map(|loan| Box::pin(loan.next()))) => false,
            _ = signs.tick(), if is_attended => true,
        };
        if is_due && give_a_sign(loans).await? {
            last_sign = Stopwatch::started(Default::default());
        }
    }
}

/// True if every Claim has had it.
async fn give_a_sign(loans: &[Loan]) -> Result<bool> {
    let signs = join_all(loans.iter().map(|loan| loan.attend(Attendance::Waiting)));
    let Ok(answers) = timeout(SIGN_OF_LIFE_EVERY, signs).await else { return Ok(false) };
    if let Some(error) = answers.iter().filter_map(|answer| answer.as_ref().err()).find(|error| error.lacks_a_role()) {
        bail!("cannot keep its place in line, which needs patch on claims: {error}");
    }
    Ok(answers.iter().all(|answer| answer.as_ref().is_ok_and(|claim| !claim.is_deleted())))
}
