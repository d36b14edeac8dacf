# For `berth serve --volume-inventory`. The first rule that matches a volume decides.

# One filer, through the NFS CSI driver or an in-tree `nfs` source.
- driver: nfs.csi.k8s.io
  handle: "filer-a*"
  zones: [east-1]
  region: east

# A datastore that is stretched over two zones.
- driver: vsphereVolume
  handle: "[metro-vsan] *"
  zones: [east-1, east-2]
  region: east

# Every Cinder volume, anywhere in one region.
- driver: cinder.csi.openstack.org
  region: west

# A disk shelf that only the nodes of one rack are cabled to. Those nodes carry the same label.
- driver: iscsi
  handle: "10.0.7.*"
  labels:
    example.com/rack: r7
