//! The hosts of EC2 and STS, by the AWS SDKs' endpoint rules.

use reqsign_core::Context;

use super::host::variable;

/// How a partition's regions start, its domain, and its domain for IPv4 and IPv6 together.
const PARTITIONS: [(&str, &str, &str); 6] = [
    ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
];
const COMMERCIAL: (&str, &str, &str) = ("", "amazonaws.com", "api.aws");

/// Whether the variables ask for other hosts than a region's plain ones.
pub fn wants_variant(host: &Context) -> bool {
    variants(host) != (false, false)
}

fn variants(host: &Context) -> (bool, bool) {
    let is_on = |name| variable(host, name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    (is_on("AWS_USE_FIPS_ENDPOINT"), is_on("AWS_USE_DUALSTACK_ENDPOINT"))
}

/// The base URL of `service`, which is `ec2` or `sts`.
pub fn url(host: &Context, service: &str, region: &str) -> String {
    let (fips, dual_stack) = variants(host);
    let (_, plain, dual) = PARTITIONS.into_iter().find(|(start, ..)| region.starts_with(start)).unwrap_or(COMMERCIAL);
    // GovCloud's plain hosts meet FIPS already.
    let suffix = if fips && (dual_stack || !region.starts_with("us-gov-")) { "-fips" } else { "" };
    let public = format!("https://{service}{suffix}.{region}.{}", if dual_stack { dual } else { plain });
    let shared = super::host::endpoint(host, "AWS_ENDPOINT_URL", &public);
    super::host::endpoint(host, &format!("AWS_ENDPOINT_URL_{}", service.to_uppercase()), &shared)
}
