# A server's --host does not cover the ports that torch opens for its workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: logparity
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: logparity}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
