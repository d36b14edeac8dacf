//! Keeps the webhook answering between SIGTERM and the moment that callers stop coming. A pod
//! hears of its deletion at the same time as the Service's endpoints do, so they lag behind it.

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use http::{HeaderValue, Version, header};
use tokio_util::sync::CancellationToken;
use tracing::info;

#[derive(clap::Args)]
pub struct ShutdownDelay {
    /// Go on serving for this long after SIGTERM, while Services stop sending requests here
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    shutdown_delay: u16,
    #[arg(skip)]
    leaving: CancellationToken,
}

impl ShutdownDelay {
    /// Once the delay has begun, each reply ends its connection. Otherwise the API server would
    /// keep using it, and could send a request just as the drain closes it.
    pub fn shed_connections(&self, routes: Router) -> Router {
        let leaving = self.leaving.clone();
        routes.layer(from_fn(move |request: Request, next: Next| {
            // HTTP/2 has a goodbye of its own that loses no request.
            let close = leaving.is_cancelled() && request.version() < Version::HTTP_2;
            async move {
                let mut response = next.run(request).await;
                if close {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                response
            }
        }))
    }

    pub async fn wait(&self) {
        if self.shutdown_delay > 0 {
            info!("stopping in {} s", self.shutdown_delay);
            self.leaving.cancel();
            tokio::time::sleep(Duration::from_secs(self.shutdown_delay.into())).await;
        }
    }
}
