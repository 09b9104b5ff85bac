AWSTemplateFormatVersion: "2010-09-09"
Description: A CodeBuild project that builds smrun, runs its selftest and pushes it to ECR.

Parameters:
  Repository:
    Type: String
    Default: smrun
    AllowedPattern: "[a-z0-9]+([._/-][a-z0-9]+)*"
    Description: The ECR repository. The first build creates it, and it outlives this stack.

Resources:
  SourceBucket:
    Type: AWS::S3::Bucket
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/codebuild/${AWS::StackName}
      RetentionInDays: 30

  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal:
              Service: codebuild.amazonaws.com
            Action: sts:AssumeRole
            Condition:
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId
      Policies:
        # push-policy.json, narrowed to this account, region and repository.
        - PolicyName: push
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ecr:GetAuthorizationToken"]
                Resource: "*"
              - Effect: Allow
                Action:
                  - ecr:BatchCheckLayerAvailability
                  - ecr:BatchGetImage
                  - ecr:CompleteLayerUpload
                  - ecr:CreateRepository
                  - ecr:DescribeRepositories
                  - ecr:GetDownloadUrlForLayer
                  - ecr:InitiateLayerUpload
                  - ecr:PutImage
                  - ecr:UploadLayerPart
                Resource: !Sub arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/${Repository}
        - PolicyName: build
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt Logs.Arn
              - Effect: Allow
                Action: ["s3:GetObject", "s3:GetObjectVersion"]
                Resource: !Sub ${SourceBucket.Arn}/smrun.zip
              - Effect: Allow
                Action: ["s3:GetBucketAcl", "s3:GetBucketLocation"]
                Resource: !GetAtt SourceBucket.Arn

  Project:
    Type: AWS::CodeBuild::Project
    Properties:
      Name: !Ref AWS::StackName
      ServiceRole: !GetAtt Role.Arn
      Source:
        Type: S3
        Location: !Sub ${SourceBucket}/smrun.zip
      Artifacts:
        Type: NO_ARTIFACTS
      Environment:
        Type: LINUX_CONTAINER
        ComputeType: BUILD_GENERAL1_MEDIUM
        Image: aws/codebuild/standard:7.0
        PrivilegedMode: true
        EnvironmentVariables:
          - Name: REPOSITORY
            Value: !Ref Repository
      LogsConfig:
        CloudWatchLogs:
          Status: ENABLED
          GroupName: !Ref Logs
      TimeoutInMinutes: 60

Outputs:
  Project:
    Value: !Ref Project
  Source:
    Description: Where to upload the zipped checkout.
    Value: !Sub s3://${SourceBucket}/smrun.zip
