# Who may connect to the gateways.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "outgate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "outgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .Values.sandboxes.namespaces }}}
          podSelector: {{ toJson .Values.sandboxes.podSelector }}
      ports:
        {{- include "outgate.sandboxPorts" . | nindent 8 }}
    {{- /* An empty `from` would mean everybody. */}}
    {{- with .Values.admin.from }}
    - from: {{ toJson . }}
      ports:
        - {protocol: TCP, port: 9080}
    {{- end }}
{{- range .Values.sandboxes.namespaces }}
---
# The gateway is a sandbox's only egress. The cluster's DNS is left out, since it would allow DNS exfiltration.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "outgate.name" $ }}-sandboxes
  namespace: {{ quote . }}
  labels:
    {{- include "outgate.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # or uninstalling the gateway would leave its sandboxes unrestricted
spec:
  podSelector: {{ toJson $.Values.sandboxes.podSelector }}
  policyTypes: [Ingress, Egress]
  {{- with $.Values.sandboxes.ingress }}
  ingress: {{ toJson . }}
  {{- end }}
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}
          podSelector:
            matchLabels:
              {{- include "outgate.selector" $ | nindent 14 }}
      ports:
        {{- include "outgate.sandboxPorts" $ | nindent 8 }}
{{- end }}
