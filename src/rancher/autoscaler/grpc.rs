//! Unary gRPC over HTTP/2: one length-prefixed message each way, and a status in the trailers.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header};
use http_body_util::StreamBody;
use hyper::body::Frame;

use crate::rancher::error::Error;
use crate::server::body::BodyError;

const CONTENT_TYPE: [(header::HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/grpc")];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    InvalidArgument = 3,
    NotFound = 5,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
}

#[derive(Debug, PartialEq)]
pub struct Status {
    pub code: Code,
    message: String,
}

impl Status {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NoSuchGroup(_) => Code::NotFound,
            Error::Refused(_) | Error::Rejected(_) => Code::FailedPrecondition,
            Error::Conflict => Code::Aborted,
            Error::Unavailable(_) => Code::Unavailable,
        };
        Self::new(code, error)
    }
}

impl From<BodyError> for Status {
    fn from(error: BodyError) -> Self {
        Self::new(if error == BodyError::Incomplete { Code::InvalidArgument } else { Code::ResourceExhausted }, error)
    }
}

pub fn decode<M: prost::Message + Default>(body: &[u8]) -> Result<M, Status> {
    match body.split_first_chunk::<5>() {
        Some(([0, length @ ..], message)) if u32::from_be_bytes(*length) as usize == message.len() => {
            M::decode(message).map_err(|error| Status::new(Code::InvalidArgument, error))
        }
        Some(([1, _, _, _, _], _)) => Err(Status::new(Code::Unimplemented, "send messages without compression")),
        _ => Err(Status::new(Code::InvalidArgument, "the body must be exactly one gRPC message")),
    }
}

pub fn respond(outcome: Result<Vec<u8>, Status>) -> Response {
    match outcome {
        Ok(message) => {
            let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", HeaderValue::from(0));
            let frames = [Frame::data(Bytes::from(framed)), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
            (CONTENT_TYPE, Body::new(StreamBody::new(futures::stream::iter(frames)))).into_response()
        }
        // With no message to send, the status goes in the headers.
        Err(Status { code, message }) => {
            let status = [("grpc-status", (code as u8).to_string()), ("grpc-message", escaped(&message))];
            (CONTENT_TYPE, status, Body::empty()).into_response()
        }
    }
}

fn escaped(message: &str) -> String {
    let short: String = message.chars().take(1_000).collect();
    url::form_urlencoded::byte_serialize(short.as_bytes()).collect::<String>().replace('+', "%20")
}

#[cfg(test)]
mod tests {
    use super::super::messages::{DeleteNodesRequest, GroupRequest};
    use super::*;

    #[test]
    fn only_one_whole_plain_message_is_read() {
        assert_eq!(decode::<GroupRequest>(b"\0\0\0\0\x03\x0a\x01p").unwrap().id, "p");
        for (body, code) in [
            (&b""[..], Code::InvalidArgument),
            (b"\0\xff\xff\xff\xff", Code::InvalidArgument),
            (b"\0\0\0\0\0\0\0\0\0\0", Code::InvalidArgument),
            (b"\0\0\0\0\x03\x0a\x01\xff", Code::InvalidArgument),
            (b"\x01\0\0\0\0", Code::Unimplemented),
        ] {
            assert_eq!(decode::<GroupRequest>(body).unwrap_err().code, code);
        }
        let nested = [&[0, 0, 1, 0, 0][..], &[0x7b; 1 << 16]].concat();
        assert_eq!(decode::<DeleteNodesRequest>(&nested).unwrap_err().code, Code::InvalidArgument);
    }

    #[test]
    fn any_text_survives_as_a_header() {
        assert_eq!(escaped("1+1 %\né"), "1%2B1%20%25%0A%C3%A9");
    }
}
