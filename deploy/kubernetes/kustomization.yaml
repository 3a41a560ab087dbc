# kubectl apply -k deploy/kubernetes. docs/deployment.md says what must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: pserver
resources: [namespace.yaml, etcd.yaml, shards.yaml, trainers.yaml]

# Set newName to where you pushed each image.
images:
  - { name: pserver, newName: pserver, newTag: 0.2.0 }
  - { name: pserver-demo, newName: pserver-demo, newTag: 0.2.0 }
