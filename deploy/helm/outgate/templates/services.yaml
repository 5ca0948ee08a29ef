apiVersion: v1
kind: Service
metadata:
  {{- include "outgate.metadata" . | nindent 2 }}
spec:
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "outgate.selector" . | nindent 4 }}
  ports:
    - {name: proxy, port: 8080, targetPort: proxy, protocol: TCP}
    - {name: dns, port: 53, targetPort: dns, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: dns-tcp, protocol: TCP}
---
# This is headless, so the control API has only the pods' own addresses, which the address guard refuses (SSRF).
apiVersion: v1
kind: Service
metadata:
  name: {{ include "outgate.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "outgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  selector:
    {{- include "outgate.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9080, targetPort: admin, protocol: TCP}
