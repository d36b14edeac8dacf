//! Why a look-up or a resize did not happen.

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request makes no sense, whatever the state of the pool.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NoSuchGroup(String),
    /// The pool's present state forbids it.
    #[error("{0}")]
    Refused(String),
    /// The Cluster object changed after it was read. Nothing was written.
    #[error("the cluster in Rancher kept changing while Berth tried to resize it; try again")]
    Conflict,
    /// Rancher said no. Nothing was written.
    #[error("{0}")]
    Rejected(String),
    /// Rancher gave no usable answer. A write may have taken effect.
    #[error("{0}")]
    Unavailable(String),
}
