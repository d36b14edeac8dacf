//! Plays cluster-autoscaler with tonic. Messages are built and read by their field numbers, so
//! that a wrong number in Berth's definitions cannot cancel itself out.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::{Buf, BufMut};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use prost::encoding::{decode_varint, encode_varint};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

use crate::support::*;

const SERVICE: &str = "/clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider";

/// An encoded message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wire(Vec<u8>);

impl Wire {
    pub fn with(mut self, field: u64, content: impl AsRef<[u8]>) -> Self {
        encode_varint(field << 3 | 2, &mut self.0);
        encode_varint(content.as_ref().len() as u64, &mut self.0);
        self.0.extend(content.as_ref());
        self
    }

    pub fn with_number(mut self, field: u64, number: i64) -> Self {
        encode_varint(field << 3, &mut self.0);
        encode_varint(number as u64, &mut self.0);
        self
    }

    /// Each occurrence of a field: its number, or its length and content.
    fn scan(&self, field: u64) -> Vec<(u64, Wire)> {
        let (mut rest, mut found) = (self.0.as_slice(), Vec::new());
        while !rest.is_empty() {
            let (key, number) = (decode_varint(&mut rest).unwrap(), decode_varint(&mut rest).unwrap());
            let content = rest.split_off(..if key & 7 == 2 { number as usize } else { 0 }).unwrap();
            found.extend((key >> 3 == field).then(|| (number, Wire(content.into()))));
        }
        found
    }

    pub fn all(&self, field: u64) -> Vec<Wire> {
        self.scan(field).into_iter().map(|(_, content)| content).collect()
    }

    pub fn one(&self, field: u64) -> Wire {
        self.all(field).pop().unwrap_or_default()
    }

    pub fn number(&self, field: u64) -> u64 {
        self.scan(field).pop().map_or(0, |(number, _)| number)
    }

    pub fn text(&self, field: u64) -> String {
        String::from_utf8(self.one(field).0).unwrap()
    }

    pub fn map(&self, field: u64, value: impl Fn(&Wire) -> String) -> BTreeMap<String, String> {
        self.all(field).iter().map(|entry| (entry.text(1), value(entry))).collect()
    }
}

impl AsRef<[u8]> for Wire {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn empty() -> Wire {
    Wire::default()
}

/// The node that a machine became.
pub fn node_ref(machine: &Value) -> Wire {
    let annotation = empty().with(1, "cluster.x-k8s.io/machine").with(2, name(machine));
    empty().with(1, text(&machine["spec"]["providerID"])).with(2, name(machine)).with(4, annotation)
}

/// What the autoscaler makes up for an instance that has no node.
pub fn stand_in(instance_id: &str) -> Wire {
    empty().with(1, instance_id).with(2, instance_id)
}

#[derive(Clone)]
pub struct Autoscaler {
    client: Client<HttpsConnector<HttpConnector>, tonic::body::Body>,
    origin: String,
}

impl Autoscaler {
    pub fn new(port: u16, cert_dir: &Path, with_certificate: bool) -> Self {
        let mut tls = (*berth::sandbox::client_tls(cert_dir, with_certificate).unwrap()).clone();
        tls.alpn_protocols = vec![b"h2".into()];
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let client = Client::builder(TokioExecutor::new()).http2_only(true).build(HttpsConnector::from((tcp, tls)));
        Self { client, origin: format!("https://127.0.0.1:{port}") }
    }

    pub async fn call(&self, method: &str, request: Wire) -> Result<Wire, Status> {
        let path = format!("{SERVICE}/{method}");
        let mut client = tonic::client::Grpc::with_origin(self.client.clone(), self.origin.parse().unwrap());
        let reply = client.unary(tonic::Request::new(request), path.parse().unwrap(), AsIs);
        Ok(tokio::time::timeout(std::time::Duration::from_secs(90), reply).await.unwrap()?.into_inner())
    }

    /// The status that refuses a body which no gRPC library would send.
    pub async fn raw(&self, method: &str, body: &[u8], encoding: &str) -> tonic::Code {
        let request = ::http::Request::post(format!("{}{SERVICE}/{method}", self.origin))
            .header("content-type", "application/grpc")
            .header("grpc-encoding", encoding)
            .body(tonic::body::Body::new(http_body_util::Full::new(bytes::Bytes::copy_from_slice(body))));
        let response = self.client.request(request.unwrap()).await.unwrap();
        Status::from_header_map(response.headers()).map_or(tonic::Code::Ok, |status| status.code())
    }

    pub async fn refresh(&self) {
        self.call("Refresh", empty()).await.unwrap();
    }

    pub async fn about(&self, method: &str, group: &str) -> Result<Wire, Status> {
        self.call(method, empty().with(1, group)).await
    }

    pub async fn resize(&self, group: &str, delta: i64) -> Result<Wire, Status> {
        let method = if delta < 0 { "NodeGroupDecreaseTargetSize" } else { "NodeGroupIncreaseSize" };
        self.call(method, empty().with_number(1, delta).with(2, group)).await
    }

    pub async fn delete(&self, group: &str, nodes: &[Wire]) -> Result<Wire, Status> {
        self.call("NodeGroupDeleteNodes", nodes.iter().fold(empty(), |all, node| all.with(1, node)).with(2, group))
            .await
    }

    pub async fn group_for(&self, node: Wire) -> String {
        self.call("NodeGroupForNode", empty().with(1, node)).await.unwrap().one(1).text(1)
    }
}

#[track_caller]
pub fn assert_fails(outcome: Result<Wire, Status>, code: tonic::Code, cause: &str) {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), code, "{status}");
    assert_contains(status.message(), cause);
}

struct AsIs;

impl Codec for AsIs {
    type Encode = Wire;
    type Decode = Wire;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for AsIs {
    type Item = Wire;
    type Error = Status;

    fn encode(&mut self, message: Wire, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message.0);
        Ok(())
    }
}

impl Decoder for AsIs {
    type Item = Wire;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Wire>, Status> {
        Ok(Some(Wire(buffer.copy_to_bytes(buffer.remaining()).into())))
    }
}
