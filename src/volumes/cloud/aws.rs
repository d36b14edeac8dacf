//! Amazon EBS, through EC2's DescribeVolumes.

use anyhow::{Context as _, Result, anyhow};
use http::request::Parts;
use http::{Request, StatusCode, header};
use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider, ECSCredentialProvider,
    EnvCredentialProvider, IMDSv2CredentialProvider, IMDSv2RegionProvider, RequestSigner, SharedConfig,
};
use reqsign_core::{Context, ProvideCredential, SignRequest};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::Handle;
use super::host::{endpoint, variable};
use super::session::{Api, Lease, Refusal, Session, time_until};
use crate::volumes::location::Location;
use crate::volumes::locator::Failure;

const API_VERSION: &str = "2016-11-15";

/// `vol-` and then letters and digits, so it needs no escaping.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VolumeId(String);

pub fn parse(handle: &str) -> Result<Handle<VolumeId>, &'static str> {
    const ADVICE: &str = "is not an EBS volume; write vol-ID or aws://ZONE/vol-ID";
    let (zone, id) =
        handle.strip_prefix("aws://").map_or(Some(("", handle)), |rest| rest.split_once('/')).ok_or(ADVICE)?;
    let digits = id.strip_prefix("vol-").ok_or(ADVICE)?;
    if !(1..=64).contains(&digits.len()) || !digits.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(ADVICE);
    }
    // People also write a region or a zone ID there. Only EC2 can tell the zone then.
    let names_a_zone = zone.ends_with(|c: char| c.is_ascii_lowercase());
    Ok(location_of(zone).filter(|_| names_a_zone).map_or_else(|| Handle::Names(VolumeId(id.into())), Handle::Located))
}

/// The region ends with the zone's first number, also in a Local Zone such as us-west-2-lax-1a.
fn location_of(zone: &str) -> Option<Location> {
    let (words, rest) = zone.split_at(zone.find(|c: char| c.is_ascii_digit())?);
    let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
    let well_formed = words.ends_with('-') && words.bytes().all(|byte| byte == b'-' || byte.is_ascii_lowercase());
    Location::new([zone], Some(&zone[..words.len() + digits])).ok().filter(|_| well_formed)
}

pub struct Ec2(Session<Account>);

impl Ec2 {
    pub fn new(host: Context) -> Self {
        Self(Session::new(Account { region: OnceCell::new() }, host))
    }

    pub async fn locate(&self, VolumeId(id): &VolumeId) -> Result<Location, Failure> {
        let host = &self.0.host;
        let region = self.0.api.region(host).await?;
        let public =
            format!("https://ec2.{region}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" });
        let url = endpoint(host, "AWS_ENDPOINT_URL_EC2", &endpoint(host, "AWS_ENDPOINT_URL", &public));
        let form = format!("Action=DescribeVolumes&Version={API_VERSION}&VolumeId.1={id}");
        let request = Request::post(format!("{url}/"))
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded; charset=utf-8")
            // Without this the signer leaves the body unsigned, which only S3 accepts.
            .header("x-amz-content-sha256", crate::api::keys::digest(&form, 64));
        let missing = || Failure::NotFound(format!("EC2 has no volume {id} in {region}; check the ID and the account"));
        let body = match self.0.send(request.body(form.into())).await {
            Err(Failure::NotFound(_)) => return Err(missing()),
            other => other?,
        };
        let reply: Described = quick_xml::de::from_reader(&body[..]).context("cannot read EC2's reply")?;
        let volume = reply.volume_set.item.into_iter().find(|volume| volume.volume_id == *id).ok_or_else(missing)?;
        let zone = volume.availability_zone;
        Ok(location_of(&zone).ok_or_else(|| anyhow!("EC2 gives {id} the zone {zone:?}, which names no region"))?)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    volume_set: VolumeSet,
}

#[derive(Deserialize)]
struct VolumeSet {
    #[serde(default)]
    item: Vec<DescribedVolume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DescribedVolume {
    volume_id: String,
    availability_zone: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorReply {
    errors: Errors,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Errors {
    error: Vec<ErrorDetail>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorDetail {
    code: String,
    message: String,
}

struct Account {
    region: OnceCell<String>,
}

impl Account {
    async fn region(&self, host: &Context) -> Result<&str> {
        const ADVICE: &str = "cannot tell the AWS region; set AWS_REGION";
        let find = || async {
            let config = SharedConfig::new().with_imds(IMDSv2RegionProvider::new());
            config.resolve_region(host).await.context(ADVICE)?.context(ADVICE)
        };
        Ok(self.region.get_or_try_init(find).await?.as_str().trim())
    }
}

impl Api for Account {
    const NAME: &str = "EC2";
    const PERMISSION: &str = "ec2:DescribeVolumes";
    type Secret = Credential;

    /// The first source that is configured decides. A chain would hide its error and go on to the node's role.
    async fn credential(&self, host: &Context) -> Result<Lease<Credential>> {
        let is_set = |name| variable(host, name).is_some();
        let credential = if is_set("AWS_ACCESS_KEY_ID") {
            EnvCredentialProvider::new().provide_credential(host).await?.context("set AWS_SECRET_ACCESS_KEY too")?
        } else if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") {
            let provider =
                AssumeRoleWithWebIdentityCredentialProvider::new().with_region(self.region(host).await?.into());
            provider.provide_credential(host).await?.context("set AWS_ROLE_ARN too")?
        } else if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI") || is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") {
            ECSCredentialProvider::new()
                .provide_credential(host)
                .await?
                .context("the container's endpoint gave none")?
        } else if let Some(profile) =
            DefaultCredentialProvider::builder().no_ecs().no_imds().build().provide_credential(host).await?
        {
            profile
        } else {
            const ADVICE: &str =
                "give Berth a role through IRSA, EKS Pod Identity or the instance, or set AWS_ACCESS_KEY_ID";
            IMDSv2CredentialProvider::new().provide_credential(host).await.context(ADVICE)?.context(ADVICE)?
        };
        let lifetime = credential.expires_in.map(time_until);
        Ok((credential, lifetime))
    }

    async fn sign(&self, host: &Context, credential: &Credential, request: &mut Parts) -> Result<()> {
        Ok(RequestSigner::new("ec2", self.region(host).await?)
            .sign_request(host, request, Some(credential), None)
            .await?)
    }

    fn refusal(status: StatusCode, body: &[u8]) -> (Refusal, String) {
        let reply: ErrorReply = quick_xml::de::from_reader(body).unwrap_or_default();
        let ErrorDetail { code, message } = reply.errors.error.into_iter().next().unwrap_or_default();
        let refusal = match code.as_str() {
            "InvalidVolume.NotFound" | "InvalidVolumeID.Malformed" => Refusal::NotFound,
            "RequestLimitExceeded" => Refusal::Busy,
            "RequestExpired" | "ExpiredToken" => Refusal::StaleCredential,
            // EC2 never answers 404, so the endpoint is wrong and nothing is known of the disk.
            _ if status == StatusCode::NOT_FOUND => Refusal::Other,
            _ => status.into(),
        };
        // This one's message quotes the signed request, session token included.
        (refusal, if code == "SignatureDoesNotMatch" { code } else { format!("{code} {message}") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_is_looked_up_unless_it_names_a_zone() {
        for handle in ["vol-1a", "aws:///vol-1a", "aws://us-east-1/vol-1a", "aws://use1-az1/vol-1a"] {
            assert_eq!(parse(handle), Ok(Handle::Names(VolumeId("vol-1a".into()))), "{handle}");
        }
        for (zone, region) in
            [("us-east-1a", "us-east-1"), ("us-gov-west-1b", "us-gov-west-1"), ("us-west-2-lax-1a", "us-west-2")]
        {
            assert_eq!(
                parse(&format!("aws://{zone}/vol-1")),
                Ok(Handle::Located(Location::new([zone], Some(region)).unwrap()))
            );
        }
        for handle in ["", "vol-", "snap-1", "aws://vol-1", "aws://a/b/vol-1", "vol-1&Action=DeleteVolume"] {
            assert!(parse(handle).is_err(), "{handle}");
        }
    }

    #[test]
    fn error_codes_decide_what_happens_next() {
        let refusal = |status: u16, code| {
            let body = format!(
                "<Response><Errors><Error><Code>{code}</Code><Message>words</Message></Error></Errors></Response>"
            );
            Account::refusal(status.try_into().unwrap(), body.as_bytes())
        };
        assert_eq!(refusal(503, "RequestLimitExceeded"), (Refusal::Busy, "RequestLimitExceeded words".into()));
        assert_eq!(refusal(400, "RequestExpired").0, Refusal::StaleCredential);
        assert_eq!(refusal(403, "SignatureDoesNotMatch").1, "SignatureDoesNotMatch");
        assert_eq!(Account::refusal(StatusCode::NOT_FOUND, b"<html>").0, Refusal::Other);
    }
}
