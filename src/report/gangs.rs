//! Why a gang lacks pods, by what makes them.

use super::advice::say;
use super::explain::Explanation;
use super::obstacles::Reason;
use super::words::{capitalised, counted};
use crate::api::keys::GANG;
use crate::model::gang::GangId;
use crate::model::maker::{Hang, Maker};
use crate::model::pod::Pod;

pub const MAKE_THE_REST: &str = "Create the gang's other pods, or lift the other gates that hold them back.";

impl Explanation {
    pub fn lacks_pods(&self) -> bool {
        self.obstacles.iter().any(|each| each.reason == Reason::GangIncomplete)
    }

    /// Says what keeps the pod's maker from making the rest, if that can be told.
    pub fn blame(&mut self, pod: &Pod, maker: Option<&Maker>) {
        let (Ok(Some(GangId { size, .. })), Some(maker)) = (GangId::of(pod), maker) else { return };
        let is_named = pod.annotation(GANG).is_some();
        let (cause, advice) = match (maker.pods_left(), maker.hang(size, is_named)) {
            (Some(left), _) if left < size && (!is_named || maker.has_one_wave()) => (
                format!("its Job has only {} left", counted(left, "pod")),
                "Wait: they start together once they all exist and the gang's earlier pods have ended. \
                 If they do not, check that Berth may get Jobs."
                    .into(),
            ),
            (_, Some(Hang { cause, cure })) => (cause, capitalised(&cure) + "."),
            _ if is_named => return,
            _ => (
                format!("its {} has yet to make them", maker.kind),
                format!(
                    "Wait: it makes more as earlier pods end. If none runs, the {}'s Events say why not.",
                    maker.kind
                ),
            ),
        };
        let lacking = self.obstacles.iter_mut().filter(|each| each.reason == Reason::GangIncomplete);
        lacking.for_each(|obstacle| obstacle.message += &format!(": {cause}"));
        self.advice.iter_mut().filter(|each| each.text == MAKE_THE_REST).for_each(|each| *each = say(&advice));
    }
}
