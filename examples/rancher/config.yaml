# For `berth serve --rancher-config`. Keep it in a Secret, or use tokenFile.
url: https://rancher.example.com
token: token-abcde:replace-me
clusterName: lab
clusterNamespace: fleet-default
