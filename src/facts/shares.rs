//! What keeps a pool's shares from working as they are written.

use super::Facts;
use super::pool::PoolEntry;
use crate::api::shares::Share;
use crate::api::team::title;

impl Facts {
    /// The worst fault, as a reason and a message.
    pub fn fault_of_shares(&self, pool @ PoolEntry { spec, meta, .. }: &PoolEntry) -> Option<(&'static str, String)> {
        let (name, guaranteed) = (&meta.name, spec.division.guaranteed);
        let overcommitted = self.capacity(pool).filter(|capacity| guaranteed > *capacity).map(|capacity| {
            let cause = format!("pool {name} guarantees {guaranteed} units and has {capacity}");
            ("Overcommitted", format!("{cause}; lower the guarantees, or add units"))
        });
        let above_parent = |share: &Share| {
            let (team, own) = (share.holder(), i64::from(share.guaranteed));
            let members =
                Some(spec.terms_of(&team).guaranteed_to_members).filter(|members| own > 0 && *members > own)?;
            let cause =
                format!("the members of {} are guaranteed {members} of pool {name}, and it only {own}", title(&team));
            Some((
                "AboveParent",
                format!("{cause}, so it counts as having {members}; raise its guarantee, or lower theirs"),
            ))
        };
        let above_limit = |share: &Share| {
            let team = share.holder();
            spec.limit_for(&team).filter(|most| spec.guarantee_of(&team) > (*most).into()).map(|_| {
                let cause = format!("{} is guaranteed more of pool {name} than it may hold", title(&team));
                ("AboveLimit", format!("{cause}; raise its limit"))
            })
        };
        let missing = |share: &Share| {
            let (exists, reason) = match share.team.is_empty() {
                true => (self.namespaces.contains_key(&share.namespace), "NoNamespace"),
                false => (self.teams.get(&share.team).is_some(), "NoTeam"),
            };
            (!exists).then(|| {
                let cause = format!("pool {name} has a share for {}, which does not exist", title(&share.holder()));
                (reason, format!("{cause}; correct the name, or create it"))
            })
        };
        let shares = || spec.shares.iter();
        overcommitted
            .or_else(|| shares().find_map(above_parent))
            .or_else(|| shares().find_map(above_limit))
            .or_else(|| shares().find_map(missing))
    }
}
