//! Tests against real etcd, kube-apiserver and kube-scheduler. They are one binary so that most
//! of them can share one control plane.

mod support;

mod allocation;
mod eviction;
mod rancher;
mod schemas;
mod volumes;
