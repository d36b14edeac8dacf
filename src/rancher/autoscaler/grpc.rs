//! Hands one call to tonic, with the status codes that this service gives.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use prost::Message;
use tonic::server::{ClientStreamingService, Grpc};
use tonic::{Code, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::rancher::error::Error;
use crate::server::body::BodyError;

/// A status travels in a header, and clients limit those.
const LONGEST_MESSAGE: usize = 1_000;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NoSuchGroup(_) => Code::NotFound,
            Error::Refused(_) | Error::Rejected(_) => Code::FailedPrecondition,
            Error::Conflict => Code::Aborted,
            Error::Unavailable(_) => Code::Unavailable,
        };
        Self::new(code, error.to_string().chars().take(LONGEST_MESSAGE).collect::<String>())
    }
}

pub fn unread(error: &BodyError) -> Response {
    let code = if *error == BodyError::Incomplete { Code::InvalidArgument } else { Code::ResourceExhausted };
    Status::new(code, error.to_string()).into_http()
}

pub async fn serve<In, Out, Answer>(
    request: http::Request<Bytes>,
    method: impl Fn(In) -> Answer + Copy + Send,
) -> Response
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Answer: Future<Output = Result<Out, Status>> + Send,
{
    let service = Method(move |messages: Streaming<In>| async move {
        let message = only_message(messages).await?;
        method(message).await.map(tonic::Response::new)
    });
    let mut grpc = Grpc::new(ProstCodec::<Out, In>::default()).max_decoding_message_size(request.body().len());
    grpc.client_streaming(service, request.map(Body::from)).await.into_response()
}

/// tonic's `unary` would accept further messages, and report a malformed one as the server's own fault.
async fn only_message<In>(mut messages: Streaming<In>) -> Result<In, Status> {
    let malformed = |status: Status| Status::invalid_argument(status.message());
    let first = messages.message().await.map_err(malformed)?;
    match (first, messages.message().await.map_err(malformed)?) {
        (Some(message), None) => Ok(message),
        _ => Err(Status::invalid_argument("the body must be exactly one gRPC message")),
    }
}

struct Method<F>(F);

impl<In, Out, F, Reply> ClientStreamingService<In> for Method<F>
where
    F: FnMut(Streaming<In>) -> Reply,
    Reply: Future<Output = Result<tonic::Response<Out>, Status>>,
{
    type Response = Out;
    type Future = Reply;

    fn call(&mut self, request: tonic::Request<Streaming<In>>) -> Reply {
        (self.0)(request.into_inner())
    }
}
