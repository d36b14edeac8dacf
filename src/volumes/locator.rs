//! Finds where a volume's disk is: by its provisioner's labels, then the inventory, then its cloud.

use tokio::sync::watch;

use super::cloud::Clouds;
use super::inventory::Inventory;
use super::location::{GA, Keys, Location};
use super::volume::{PLACEHOLDER, Volume};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// The volume does not name one disk.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The cloud gave no usable answer, this time.
    #[error("{0}")]
    Unavailable(String),
}

pub struct Locator {
    pub inventory: watch::Receiver<Inventory>,
    pub clouds: Clouds,
}

impl Locator {
    /// The location and the keys to write it under; `None` for a volume that is not Berth's to place.
    pub async fn locate(&self, volume: &Volume) -> Result<Option<(Location, Keys)>, Failure> {
        if let Some(labelled) = volume.provisioned_location() {
            return labelled.map(Some).map_err(Failure::Invalid);
        }
        let Some(source) = volume.source.as_ref().filter(|source| source.handle != PLACEHOLDER) else {
            return Ok(None);
        };
        let listed = self.inventory.borrow().find(source).cloned();
        let location = match listed {
            Some(location) => Some(location),
            None => self.clouds.locate(source, volume.zone_label()).await?,
        };
        Ok(location.map(|location| (location, GA)))
    }

    /// Whether [`Self::locate`] has anything to go by.
    pub fn covers(&self, volume: &Volume) -> bool {
        let known = |source| self.clouds.covers(source) || self.inventory.borrow().find(source).is_some();
        volume.provisioned_location().is_some() || volume.source.as_ref().is_some_and(known)
    }
}
