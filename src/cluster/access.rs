//! Who the client is, and what it may do.

use serde_json::{Value, json};

use super::client::{ApiClient, ApiError};
use crate::api::path::{Kind, Path};

const SELF_REVIEWS: Kind = Kind::new("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews");
const ACCESS_REVIEWS: Kind =
    Kind::new("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews");

impl ApiClient {
    pub async fn user_name(&self) -> Result<String, ApiError> {
        let review = self.review(SELF_REVIEWS, Value::Null).await?;
        Ok(review["status"]["userInfo"]["username"].as_str().unwrap_or_default().into())
    }

    /// Whether it may do that to any object of the kind in the namespace; with `""`, in the cluster.
    pub async fn may_in(&self, verb: &str, kind: Kind, namespace: &str) -> Result<bool, ApiError> {
        let group = kind.api_version.split_once('/').map_or("", |(group, _)| group);
        let (resource, part) = kind.plural.split_once('/').unwrap_or((kind.plural, ""));
        let request =
            json!({"verb": verb, "group": group, "resource": resource, "subresource": part, "namespace": namespace});
        Ok(self.review(ACCESS_REVIEWS, json!({"resourceAttributes": request})).await?["status"]["allowed"] == true)
    }

    /// Whether the collection is served to it. This reads one object at most.
    pub async fn can_list(&self, path: Path) -> Result<bool, ApiError> {
        match self.version_of(path).await {
            Err(error) if error.code() == Some(403) => Ok(false),
            listed => listed.map(|_| true),
        }
    }

    async fn review(&self, kind: Kind, spec: Value) -> Result<Value, ApiError> {
        let mut review = json!({"apiVersion": kind.api_version, "kind": kind.kind});
        if !spec.is_null() {
            review["spec"] = spec;
        }
        self.create(kind.all(""), &review).await
    }
}
