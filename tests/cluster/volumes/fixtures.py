"""Set-up for the volume tests, run in moto's virtualenv. Prints one JSON value."""

import base64
import json
import sys
import urllib.request


def aws_account(url):
    """A volume, and a user and a role that may do nothing but describe volumes."""
    import boto3

    session = boto3.Session("setup", "setup", region_name="eu-west-1")
    ec2, iam, sts = (session.client(name, endpoint_url=url) for name in ("ec2", "iam", "sts"))

    def policy(**statement):
        return json.dumps({"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **statement}]})

    describe = {"PolicyName": "describe", "PolicyDocument": policy(Action="ec2:DescribeVolumes", Resource="*")}
    iam.create_user(UserName="berth")
    iam.put_user_policy(UserName="berth", **describe)
    trust = policy(Action="sts:AssumeRole", Principal={"AWS": "*"})
    role = iam.create_role(RoleName="berth", AssumeRolePolicyDocument=trust)["Role"]["Arn"]
    iam.put_role_policy(RoleName="berth", **describe)
    assumed = sts.assume_role(RoleArn=role, RoleSessionName="berth")["Credentials"]
    assumed.update(Token=assumed.pop("SessionToken"), Expiration=assumed["Expiration"].isoformat())
    ec2.create_volume(AvailabilityZone="eu-west-1a", Size=1)
    volume = ec2.create_volume(AvailabilityZone="eu-west-1b", Size=1)["VolumeId"]
    return {"volume": volume, "role": role, "session": assumed, "key": iam.create_access_key(UserName="berth")["AccessKey"]}


def check_signatures(url):
    request = urllib.request.Request(f"{url}/moto-api/reset-auth", b"0", {"Content-Type": "text/plain"})
    return json.load(urllib.request.urlopen(request, timeout=60))


def rsa_key():
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption())
    public = key.public_key().public_bytes(form.Encoding.DER, form.PublicFormat.PKCS1)
    return {"private": private.decode(), "public": base64.b64encode(public).decode()}


COMMANDS = {"aws-account": aws_account, "check-signatures": check_signatures, "rsa-key": rsa_key}
print(json.dumps(COMMANDS[sys.argv[1]](*sys.argv[2:]), default=str))
