//! The probe listener's routes.

use axum::Router;
use axum::routing::get;
use http::{StatusCode, header};

use crate::runtime::Context;

/// `/healthz`, `/readyz` and `/metrics`.
pub fn routes(context: &Context) -> Router {
    let Context { health, metrics, tasks, .. } = context.clone();
    let ready = async move || match health.problems().as_slice() {
        _ if tasks.draining.is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".to_owned()),
        [] => (StatusCode::OK, "ok\n".to_owned()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    };
    let page = async move || ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics.render());
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready)).route("/metrics", get(page))
}
