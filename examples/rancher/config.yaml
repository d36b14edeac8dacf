# For `berth serve --rancher-config`. Keep it in a Secret, or use tokenFile.
url: https://rancher.example.com
# Made with No Scope. By default Rancher lets a token live 90 days at most.
token: token-abcde:replace-me
clusterName: lab
clusterNamespace: fleet-default
