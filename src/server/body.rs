//! Reads request bodies within limits of size, time and total memory, and writes JSON replies.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use http_body_util::BodyExt;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const READ_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BodyError {
    #[error("the request is larger than the limit of {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("too many large requests are in progress; send this one again")]
    Busy,
    #[error("the request did not arrive whole within {} s", READ_DEADLINE.as_secs())]
    Incomplete,
}

/// The limits of one listener.
#[derive(Clone)]
pub struct BodyLimits {
    each: usize,
    shared: Arc<Semaphore>,
}

/// A request body, which counts against its listener's memory until it is dropped.
pub struct Received {
    pub bytes: Vec<u8>,
    _memory: Option<OwnedSemaphorePermit>,
}

impl BodyLimits {
    /// At most `each` bytes in one body, and `together` in all that are in memory at once.
    pub fn new(each: usize, together: usize) -> Self {
        Self { each, shared: Arc::new(Semaphore::new(together)) }
    }

    pub async fn read(&self, body: Body) -> Result<Received, BodyError> {
        tokio::time::timeout(READ_DEADLINE, self.collect(body)).await.unwrap_or(Err(BodyError::Incomplete))
    }

    async fn collect(&self, mut body: Body) -> Result<Received, BodyError> {
        if body.size_hint().lower() > self.each as u64 {
            return Err(BodyError::TooLarge(self.each));
        }
        let mut bytes = Vec::new();
        let mut memory: Option<OwnedSemaphorePermit> = None;
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame.map_err(|_| BodyError::Incomplete)?.into_data() else { continue };
            if bytes.len() + data.len() > self.each {
                return Err(BodyError::TooLarge(self.each));
            }
            let size = u32::try_from(data.len()).map_err(|_| BodyError::TooLarge(self.each))?;
            let more = self.shared.clone().try_acquire_many_owned(size).map_err(|_| BodyError::Busy)?;
            match &mut memory {
                Some(memory) => memory.merge(more),
                None => memory = Some(more),
            }
            bytes.extend_from_slice(&data);
        }
        Ok(Received { bytes, _memory: memory })
    }
}

pub fn json_reply(status: StatusCode, body: &impl Serialize) -> Response {
    match serde_json::to_vec(body) {
        Ok(bytes) => (status, [(header::CONTENT_TYPE, "application/json")], bytes).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn size_memory_and_time_are_bounded() {
        let limits = BodyLimits::new(4, 6);
        assert_eq!(limits.read(Body::from("12345")).await.err(), Some(BodyError::TooLarge(4)));
        let first = limits.read(Body::from("1234")).await;
        assert_eq!(limits.read(Body::from("123")).await.err(), Some(BodyError::Busy));
        drop(first);
        assert_eq!(limits.read(Body::from("123")).await.unwrap().bytes, b"123");
        let stalled = Body::from_stream(futures::stream::pending::<std::io::Result<Vec<u8>>>());
        assert_eq!(limits.read(stalled).await.err(), Some(BodyError::Incomplete));
    }
}
