//! EC2, Compute Engine, Azure Resource Manager and the three clouds' token services, on loopback.
//! A request with the wrong path, query or credential is refused.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::StatusCode;
use http_body_util::BodyExt;
use parking_lot::{Mutex, MutexGuard};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Value, json, merged};

pub const PROJECT: &str = "lab-project";
/// Has characters that a form must escape.
pub const SECRET: &str = "s3cr&t=+~";
const COMPUTE: &str = "https://www.googleapis.com/compute/v1";

/// What the next call for a disk gets instead of an answer.
#[derive(Clone, Copy)]
pub enum Fault {
    Throttle { retry_after: u32 },
    Forbid,
    Hang,
    Garbage,
}

#[derive(Default)]
pub struct State {
    /// By path, without the API's prefix.
    disks: BTreeMap<String, Value>,
    pub faults: VecDeque<Fault>,
    /// The EBS volumes about which every call is refused.
    pub forbidden: Vec<String>,
    /// The statuses that the next calls for a token get.
    pub token_faults: VecDeque<u16>,
    /// The path of each call for a disk.
    pub calls: Vec<String>,
    /// How each token was obtained.
    pub grants: Vec<&'static str>,
    /// The only token that is accepted.
    pub token: Option<String>,
    pub token_seconds: u64,
    pub federated_token: String,
    /// A Google service account's RSA public key, as DER.
    pub public_key: Vec<u8>,
    /// What AWS's instance and container endpoints hand out.
    pub aws_credentials: Value,
}

pub struct FakeCloud {
    pub url: String,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl FakeCloud {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { token_seconds: 3600, ..Default::default() }));
        let shared = state.clone();
        let routes = axum::Router::new().fallback(move |request: Request| async move {
            let call = Call::read(request).await;
            let answer = shared.lock().answer(&call);
            match answer {
                Some(answer) => answer,
                None => std::future::pending().await,
            }
        });
        Self { url, state, _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())) }
    }

    /// Points every endpoint that Berth could call at this server.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let plain = [
            "AWS_ENDPOINT_URL",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "AZURE_RESOURCE_MANAGER_ENDPOINT",
            "AZURE_POD_IDENTITY_AUTHORITY_HOST",
            "AZURE_AUTHORITY_HOST",
        ];
        let google = [
            ("GCE_METADATA_HOST", self.url.replace("http://", "")),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", format!("{}/compute/v1/", self.url)),
        ];
        plain.map(|name| (name, self.url.clone())).into_iter().chain(google).collect()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.state().calls)
    }

    /// Zonal with one zone, otherwise regional. Returns its CSI handle.
    pub fn add_gce_disk(&self, name: &str, zones: &[&str]) -> String {
        let url = |zone| format!("{COMPUTE}/projects/{PROJECT}/zones/{zone}");
        let (place, disk) = match zones {
            [zone] => (format!("zones/{zone}"), json!({"name": name, "zone": url(zone)})),
            _ => (
                format!("regions/{}", zones[0].rsplit_once('-').unwrap().0),
                json!({"name": name, "replicaZones": zones.iter().map(url).collect::<Vec<_>>()}),
            ),
        };
        let handle = format!("projects/{PROJECT}/{place}/disks/{name}");
        self.state().disks.insert(handle.clone(), disk);
        handle
    }

    pub fn add_ebs_volume(&self, id: &str, zone: &str, outpost: Option<&str>) {
        let arn = outpost.map(|id| format!("<outpostArn>arn:aws:outposts:eu-west-1:1:outpost/{id}</outpostArn>"));
        let fields = format!("<availabilityZone>{zone}</availabilityZone>{}", arn.unwrap_or_default());
        self.state().disks.insert(id.into(), fields.into());
    }

    /// Returns its handle.
    pub fn add_azure_disk(&self, name: &str, disk: Value) -> String {
        let handle = format!("/subscriptions/other/resourceGroups/data/providers/Microsoft.Compute/disks/{name}");
        self.state().disks.insert(handle.clone(), disk);
        handle
    }
}

struct Call {
    head: http::request::Parts,
    /// From the query and the form.
    fields: BTreeMap<String, String>,
}

impl Call {
    async fn read(request: Request) -> Self {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let fields =
            [query, &body].into_iter().flat_map(|text| url::form_urlencoded::parse(text).into_owned()).collect();
        Self { head, fields }
    }

    fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

fn reply(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), body.to_string()).into_response()
}

fn error(status: u16, reason: &str, message: &str) -> Response {
    reply(status, json!({"error": {"code": reason, "message": message, "errors": [{"reason": reason}]}}))
}

impl State {
    /// `None` to hang.
    fn answer(&mut self, call: &Call) -> Option<Response> {
        let path = call.head.uri.path();
        let own_url = format!("http://{}", call.header("host"));
        let from_google = call.header("metadata-flavor") == "Google";
        let from_ec2 = call.header("x-aws-ec2-metadata-token") == "session";
        let asks_for_token = path.ends_with("/token") || call.field("Action") == "AssumeRoleWithWebIdentity";
        if asks_for_token && let Some(status) = self.token_faults.pop_front() {
            // STS throttles with a 400.
            let body = "<ErrorResponse><Error><Code>Throttling</Code><Message>slow</Message></Error></ErrorResponse>";
            return Some(
                (StatusCode::from_u16(status).unwrap(), if status == 400 { body } else { "" }).into_response(),
            );
        }
        Some(match (call.head.method.as_str(), path) {
            ("POST", "/") if call.field("Action") == "DescribeVolumes" => self.describe(call.field("VolumeId.1")),
            ("POST", "/") if call.field("WebIdentityToken") == self.federated_token => self.assume_role(),
            ("GET", "/computeMetadata/v1/instance/zone") if from_google => {
                "projects/1/zones/us-east1-c".into_response()
            }
            ("GET", _) if path.starts_with("/compute/v1/") || path.starts_with("/subscriptions/") => self.disk(call)?,
            ("GET", "/computeMetadata/v1/project/project-id") if from_google => PROJECT.into_response(),
            ("GET", "/computeMetadata/v1/instance/service-accounts/default/token") if from_google => {
                self.grant("metadata")
            }
            ("POST", "/google/token") if self.is_signed_by_the_key(call, &own_url) => self.grant("key"),
            ("GET", "/metadata/identity/oauth2/token")
                if [call.header("metadata"), call.field("api-version"), call.field("resource")]
                    == ["true", "2018-02-01", &own_url] =>
            {
                self.grant("managed identity")
            }
            ("POST", "/tenant/oauth2/v2.0/token") => self.entra(call, &own_url),
            ("PUT", "/latest/api/token") => "session".into_response(),
            ("GET", "/latest/meta-data/placement/region") if from_ec2 => "eu-west-1".into_response(),
            ("GET", "/latest/meta-data/iam/security-credentials/") if from_ec2 => "node".into_response(),
            ("GET", "/latest/meta-data/iam/security-credentials/node") if from_ec2 => self.aws_grant("instance"),
            ("GET", "/v1/credentials") if call.header("authorization") == self.federated_token => {
                self.aws_grant("pod identity")
            }
            _ => error(400, "badRequest", &format!("unexpected: {} {}", call.head.method, call.head.uri)),
        })
    }

    fn grant(&mut self, how: &'static str) -> Response {
        self.grants.push(how);
        let token = self.token.insert(format!("bearer-{}", self.grants.len()));
        let seconds =
            if how == "managed identity" { json!(self.token_seconds.to_string()) } else { json!(self.token_seconds) };
        reply(200, json!({"access_token": token, "expires_in": seconds, "token_type": "Bearer"}))
    }

    fn assume_role(&mut self) -> Response {
        self.grants.push("web identity");
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
         <AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey><SessionToken>c</SessionToken>\
         <Expiration>2200-01-01T00:00:00Z</Expiration>\
         </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
            .into_response()
    }

    /// Signatures are left to moto, which knows neither Outposts nor the length of an ID.
    fn describe(&mut self, id: &str) -> Response {
        self.calls.push(id.into());
        let refuse = |status, code: &str, message: &str| {
            let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
            (status, format!("<Response><Errors>{error}</Errors></Response>")).into_response()
        };
        let forbidden = self.forbidden.iter().any(|each| each == id).then_some(Fault::Forbid);
        match (forbidden.or_else(|| self.faults.pop_front()), self.disks.get(id).and_then(Value::as_str)) {
            (Some(_), _) => refuse(StatusCode::FORBIDDEN, "UnauthorizedOperation", "not allowed"),
            _ if ![8, 17].contains(&(id.len() - "vol-".len())) => {
                refuse(StatusCode::BAD_REQUEST, "InvalidParameterValue", "the parameter volumes is invalid")
            }
            (_, None) => refuse(StatusCode::BAD_REQUEST, "InvalidVolume.NotFound", "no such volume"),
            (_, Some(fields)) => {
                let set = format!("<volumeSet><item><volumeId>{id}</volumeId>{fields}</item></volumeSet>");
                format!("<DescribeVolumesResponse>{set}</DescribeVolumesResponse>").into_response()
            }
        }
    }

    fn aws_grant(&mut self, how: &'static str) -> Response {
        self.grants.push(how);
        reply(200, merged(json!({"Code": "Success"}), self.aws_credentials.clone()))
    }

    fn entra(&mut self, call: &Call, resource: &str) -> Response {
        let common = ["grant_type", "client_id", "scope"].map(|name| call.field(name))
            == ["client_credentials", "client", &format!("{resource}/.default")];
        let assertion = ["client_assertion_type", "client_assertion"].map(|name| call.field(name))
            == ["urn:ietf:params:oauth:client-assertion-type:jwt-bearer", &self.federated_token];
        match () {
            () if common && call.field("client_secret") == SECRET => self.grant("secret"),
            () if common && assertion => self.grant("federation"),
            () => reply(401, json!({"error_description": "AADSTS7000215: Invalid client secret.\r\nTrace ID: 1"})),
        }
    }

    fn is_signed_by_the_key(&self, call: &Call, own_url: &str) -> bool {
        let decode = |part| BASE64_URL_SAFE_NO_PAD.decode(part).unwrap();
        let (signed, signature) = call.field("assertion").rsplit_once('.').unwrap();
        let claims: Value = serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &self.public_key);
        call.field("grant_type") == "urn:ietf:params:oauth:grant-type:jwt-bearer"
            && claims["aud"] == format!("{own_url}/google/token")
            && claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
            && key.verify(signed.as_bytes(), &decode(signature)).is_ok()
    }

    fn disk(&mut self, call: &Call) -> Option<Response> {
        let compute_path = call.head.uri.path().strip_prefix("/compute/v1/");
        let path = compute_path.unwrap_or(call.head.uri.path());
        self.calls.push(path.into());
        if self.token.as_ref().is_none_or(|token| call.header("authorization") != format!("Bearer {token}")) {
            return Some(error(401, "ExpiredAuthenticationToken", "the token has expired"));
        }
        let query = if compute_path.is_some() { None } else { Some("api-version=2023-04-02") };
        Some(match self.faults.pop_front() {
            Some(Fault::Hang) => return None,
            Some(Fault::Garbage) => "<html>".into_response(),
            Some(Fault::Forbid) => error(403, "forbidden", "not allowed"),
            Some(Fault::Throttle { retry_after }) => {
                let refusal = error(if compute_path.is_some() { 403 } else { 429 }, "rateLimitExceeded", "slow down");
                ([("retry-after", retry_after.to_string())], refusal).into_response()
            }
            None if path == format!("projects/{PROJECT}/aggregated/disks") => self.search(call),
            None if call.head.uri.query() != query => error(400, "badRequest", "wrong query"),
            None => match self.disks.get(path) {
                Some(disk) => reply(200, disk.clone()),
                None => error(404, "notFound", &format!("{path} was not found")),
            },
        })
    }

    /// One disk to a page.
    fn search(&self, call: &Call) -> Response {
        let Some(name) = call.field("filter").strip_prefix("name = ") else {
            return error(400, "invalid", "wrong filter");
        };
        let index: usize = call.field("pageToken").strip_prefix("+/").map_or(0, |index| index.parse().unwrap());
        let mut found = self.disks.iter().filter(|(_, disk)| disk["name"] == name.trim_matches('"')).skip(index);
        let mut page = json!({"items": {"zones/asia-east1-a": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}});
        if let Some((path, disk)) = found.next() {
            page["items"][path.split('/').collect::<Vec<_>>()[2..4].join("/")] = json!({"disks": [disk]});
        }
        if found.next().is_some() {
            page["nextPageToken"] = format!("+/{}", index + 1).into();
        }
        reply(200, page)
    }
}
