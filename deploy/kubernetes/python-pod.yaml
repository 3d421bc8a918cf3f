# A Python application whose spans the agent can see. Its image needs the OpenTelemetry SDK and nothing of
# otel-lens, and the pod needs no privileges.
apiVersion: v1
kind: Pod
metadata:
  name: checkout
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile:
      type: RuntimeDefault
  initContainers:
    - name: otel-lens-publisher
      image: registry.example.com/otel-lens:latest
      command: [cp, -r, /opt/otel-lens/publisher/., /otel-lens]
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void} # the image asks for the GPUs, for the agent
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      resources:
        limits: {cpu: 100m, memory: 32Mi}
      volumeMounts:
        - {name: otel-lens, mountPath: /otel-lens}
  containers:
    - name: checkout
      image: registry.example.com/checkout:latest
      env:
        - {name: PYTHONPATH, value: /otel-lens} # first, if the image has a PYTHONPATH of its own
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - {name: otel-lens, mountPath: /otel-lens, readOnly: true}
  volumes:
    - name: otel-lens
      emptyDir: {sizeLimit: 16Mi}
